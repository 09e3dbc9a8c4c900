"""The trainer's methods for exporting a model and sharing it."""

from trainer.assembly import Assembly


class Exporting(Assembly):
    trainer_subfolder = "train"
    trainer_config_file = "train_config.yaml"
    dataset_config_file = "dataset_config.yaml"
    optimizer_file = "optimizer.pt"
    lr_scheduler_file = "lr_scheduler.pt"
    trainer_state_file = "trainer_state.yaml"
