"""Making a trainer's parts: first the job, in which a mistake leaves no folder behind, and then the run."""

from trainer.build.collator import default_collator
from trainer.build.job import Given, check_arguments, make_context, make_job
from trainer.build.restoring import restore
from trainer.build.run import make_exporter, make_run

__all__ = [
    "Given",
    "check_arguments",
    "default_collator",
    "make_context",
    "make_exporter",
    "make_job",
    "make_run",
    "restore",
]
