"""What a model says of itself, by its class or its config."""

from typing import Any

from torch import nn

from trainer.core.methods import parameter_names

_PREDICTING_IN_PLACE = ("ForMaskedLM", "ForPreTraining", "ForTokenClassification")


def base_of(model: Any) -> Any:
    """The model inside PEFT's wrapper."""
    is_wrapped = hasattr(model, "peft_config") and hasattr(model, "get_base_model")
    return model.get_base_model() if is_wrapped else model


def class_in_transformers(model: nn.Module) -> str:
    """The name of the class whose `forward` runs, if that is one of Transformers'."""
    owner = next(cls for cls in type(base_of(model)).__mro__ if "forward" in vars(cls))
    return owner.__name__ if owner.__module__.startswith("transformers.") else ""


def takes_labels_in_own_code(model: nn.Module) -> bool:
    return not class_in_transformers(model) and "labels" in parameter_names(base_of(model).forward)


def guesses_its_loss(model: nn.Module) -> bool:
    """Such a model picks its loss by the look of the labels: one logit makes it a regression. A task knows better."""
    return class_in_transformers(model).endswith("Classification")


def is_output_of_transformers(outputs: Any) -> bool:
    return type(outputs).__module__.startswith("transformers.")


def is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True


def predicts_in_place(model: nn.Module) -> bool:
    """Whether its output at a position is for the label at that position."""
    return is_encoder_decoder(model) or class_in_transformers(model).endswith(_PREDICTING_IN_PLACE)


def is_causal(model: nn.Module) -> bool:
    can_generate = getattr(base_of(model), "can_generate", None)
    return bool(class_in_transformers(model) and can_generate and can_generate()) and not predicts_in_place(model)


def stated_multilabel(model: nn.Module) -> bool | None:
    problem_type = getattr(getattr(model, "config", None), "problem_type", None)
    return {"multi_label_classification": True, "single_label_classification": False}.get(str(problem_type))


def ends_in_sigmoid(model: nn.Module) -> bool:
    while getattr(type(model), "forward", None) is nn.Sequential.forward and (layers := list(model.children())):
        model = layers[-1]
    return isinstance(model, nn.Sigmoid)
