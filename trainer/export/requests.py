"""What a trainer has to export."""

from typing import TYPE_CHECKING, Any

from trainer.export.folder import Names, preprocessor_of
from trainer.export.pretrained import can_save_pretrained

if TYPE_CHECKING:
    from trainer.base import BaseTrainer


def file_names(trainer: "BaseTrainer", **given: str | None) -> Names:
    """Those that are `given`, else those of the trainer's class."""
    own = {
        "subfolder": trainer.trainer_subfolder,
        "config": trainer.trainer_config_file,
        "dataset_config": trainer.dataset_config_file,
        "optimizer": trainer.optimizer_file,
        "lr_scheduler": trainer.lr_scheduler_file,
        "state": trainer.trainer_state_file,
        "logs": trainer.trainer_csv_log_file,
    }
    return Names(**own | {part: name for part, name in given.items() if name is not None})


def preprocessor_in_use(trainer: "BaseTrainer") -> Any:
    """The one that was given, else the model's, else the tokenizer of the task or the collator."""
    tokenizers = (getattr(each, "tokenizer", None) for each in (trainer.task, trainer.data_collator))
    found = [trainer.preprocessor, preprocessor_of(trainer.model), *filter(can_save_pretrained, tokenizers)]
    return next((each for each in found if each is not None), None)


def dataset_in_use(trainer: "BaseTrainer") -> Any:
    dataset = trainer.train_dataset
    return getattr(trainer.train_loader, "dataset", None) if dataset is None else dataset
