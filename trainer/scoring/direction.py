"""What a measure's name says of its direction."""

import re

# Words such as dice, iou or ssim tell nothing: they are given to a score and to the loss that is made of it.
_LOWER_IS_BETTER = {
    "loss",
    "losses",
    "error",
    "errors",
    "err",
    "wer",
    "cer",
    "eer",
    "mse",
    "rmse",
    "mae",
    "mape",
    "nll",
}
_LOWER_IS_BETTER |= {"perplexity", "ppl", "fid"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "precision", "recall", "auc", "auroc", "bleu", "rouge", "psnr"}
_REVERSING = {"neg", "negative", "minus", "inv", "inverse"}
_WORD = re.compile(r"[Ff]1|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def by_name(name: str) -> bool | None:
    """Whether higher is better. None unless whole words of the name say so, and agree."""
    words = {word.lower() for word in _WORD.findall(name)}
    is_higher, is_lower = bool(words & _HIGHER_IS_BETTER), bool(words & _LOWER_IS_BETTER)
    return None if is_higher == is_lower or words & _REVERSING else is_higher
