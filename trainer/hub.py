"""The error that a push to the Hugging Face Hub, or a fetch from it, raises."""

from trainer.export.hub import HubError

__all__ = ["HubError"]
