"""What to say of a name that is no setting of ours: above all, what Transformers' and Lightning's are called here."""

from collections.abc import Collection

from trainer.errors import nearest, unknown

_FEW_SETTINGS = 12

# Those that differ in name only, each under the field that takes the same value.
_SAME_VALUE = {
    "lr": ("learning_rate",),
    "training_seed": ("seed", "data_seed"),
    "epochs": ("num_train_epochs", "num_epochs", "max_epochs"),
    "max_updates": ("max_steps",),
    "batch_size": ("per_device_train_batch_size", "train_batch_size"),
    "eval_batch_size": ("per_device_eval_batch_size",),
    "grad_clip": ("max_grad_norm", "gradient_clip_val"),
    "activation_checkpointing": ("gradient_checkpointing",),
    "output_path": ("output_dir", "default_root_dir", "logging_dir"),
    "plot_step": ("logging_steps", "log_every_n_steps"),
    "save_n_checkpoints": ("save_total_limit",),
    "save_n_best": ("save_top_k",),
    "run_eval_steps": ("val_check_interval",),
    "run_eval": ("do_eval",),
    "max_eval_batches": ("limit_val_batches",),
    "target_loss": ("metric_for_best_model", "monitor"),
    "num_loader_workers": ("dataloader_num_workers", "num_workers"),
    "drop_last": ("dataloader_drop_last",),
    "compile": ("torch_compile",),
    "allow_tf32": ("tf32",),
    "cudnn_deterministic": ("deterministic", "full_determinism"),
    "cudnn_benchmark": ("benchmark",),
    "progress": ("enable_progress_bar",),
    "save_checkpoints": ("enable_checkpointing",),
    "project_name": ("project",),
    "grad_accum_steps": ("gradient_accumulation_steps", "accumulate_grad_batches"),
}
RENAMED = {theirs: ours for ours, names in _SAME_VALUE.items() for theirs in names}

_WRITTEN_AS = {
    "TrainerArgs(continue_path=...), or auto_resume=True": ("resume_from_checkpoint", "ckpt_path"),
    "TrainerArgs(start_with_eval=True)": ("eval_on_start", "num_sanity_val_steps"),
    "TrainerArgs(dry_run=...)": ("fast_dev_run",),
    "TrainerArgs(overfit_batch=True)": ("overfit_batches",),
    "TrainerArgs(small_run=...)": ("limit_train_batches",),
    "optimizer='AdamW' and optimizer_params={'weight_decay': ...}": ("weight_decay",),
    "optimizer_params={'betas': (..., ...)}": ("adam_beta1", "adam_beta2"),
    "optimizer_params={'eps': ...}": ("adam_epsilon",),
    "optimizer, with a name in torch.optim": ("optim",),
    "lr_scheduler, such as 'WarmupLinear' or 'WarmupCosine'": ("lr_scheduler_type",),
    "lr_scheduler_params": ("lr_scheduler_kwargs",),
    "lr_scheduler='WarmupLinear' and lr_scheduler_params={'warmup_steps': ...}": ("warmup_steps", "warmup_ratio"),
    "precision='bf16'": ("bf16",),
    "mixed_precision=True and precision='fp16'": ("fp16",),
    "evaluate_every, such as '500 updates'": ("eval_steps", "eval_strategy", "evaluation_strategy"),
    "evaluate_every, such as '2 epochs'": ("check_val_every_n_epoch",),
    "checkpoint_every, such as '500 updates'": ("save_steps", "every_n_train_steps"),
    "checkpoint_every, such as '1 epoch'": ("save_strategy", "every_n_epochs"),
    "train_for, such as '11 h'": ("max_time",),
    "target_mode='max' or 'min'": ("greater_is_better",),
    "dashboard_logger, such as 'wandb' or 'none'": ("report_to", "logger"),
    "progress=False": ("disable_tqdm",),
    "device='cpu'": ("use_cpu", "no_cuda"),
    "sharding='fsdp'": ("fsdp", "fsdp_config", "deepspeed"),
    "a launcher, such as torchrun, and sharding='fsdp' to shard": ("devices", "num_nodes", "strategy"),
    "task=Classifier(label_smoothing=...)": ("label_smoothing_factor",),
    "task=Seq2Seq(tokenizer, ...)": ("predict_with_generate", "generation_max_length", "generation_num_beams"),
    "Trainer(metrics=...)": ("compute_metrics",),
    "Trainer(preprocessor=...)": ("processing_class", "tokenizer"),
    "Trainer(optimizer=..., lr_scheduler=...)": ("optimizers",),
    "trainer.restore_best() after fit": ("load_best_model_at_end",),
    "trainer.push_to_hub(repo_id) after fit": ("push_to_hub", "hub_model_id"),
    "trainer.fit_with_largest_batch_size()": ("auto_find_batch_size",),
}
_OURS = {theirs: ours for ours, names in _WRITTEN_AS.items() for theirs in names}
_OURS |= {
    theirs: f"{'TrainerArgs' if ours == 'grad_accum_steps' else 'TrainerConfig'}({ours}=...)"
    for theirs, ours in RENAMED.items()
}
# A script may well keep an object or a choice of its own under these.
_EVERYDAY_WORDS = ("tokenizer", "logger", "strategy", "devices", "monitor", "project", "benchmark", "optimizers")


def is_another_name_for_a_setting(name: str) -> bool:
    return name in _OURS and name not in _EVERYDAY_WORDS


def our_way(name: str) -> str | None:
    """How to write here what another trainer calls `name`."""
    return _OURS.get(name.replace("-", "_"))


def unknown_setting(name: str, known: Collection[str], kind: str = "setting") -> str:
    """One short line, which never lists a whole config."""
    if ours := our_way(name):
        return f"Unknown {kind} {name!r}. Use {ours}."
    if len(known) > _FEW_SETTINGS and nearest(name, known) is None:
        return f"Unknown {kind} {name!r}. The script's --help lists the settings."
    return unknown(kind, name, known)
