"""From the reports of a check's launches to what holds, and why the rest does not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer.cli.script import Launched

Record = Mapping[str, Any]

_REMEDIES = {
    ("repeats", "batch"): "The data differs from launch to launch. Seed any random split or listing before it is made.",
    ("repeats", ""): (
        "Something is not deterministic. Seed any generator of your own, and any random tensor outside the model's "
        "state. On a GPU, call torch.use_deterministic_algorithms(True)."
    ),
    (
        "resume",
        "batch",
    ): "The dataset or the collator has state of its own: give the dataset state_dict and load_state_dict.",
    ("resume", "hook"): "The hook does not get all of its state back: check its state_dict and load_state_dict.",
    ("resume", "optimizer"): "The optimizer or its schedule keeps state outside its state_dict.",
    ("resume", ""): (
        "A module or a hook has state that is not saved. Give a hook state_dict and load_state_dict, and make a "
        "module's counter a buffer."
    ),
    (
        "evaluation",
        "batch",
    ): "Evaluation moves the training data. Give the two their own dataset, collator and generator.",
    (
        "evaluation",
        "",
    ): "Evaluation changes state that training uses. Change it only if self.training or trainer.training.",
}


class Check(NamedTuple):
    """`holds` is None where it does not apply. `update` counts from 1."""

    name: str
    holds: bool | None
    detail: str
    update: int | None = None
    part: str | None = None


def runs(first: Launched) -> Check:
    report = first.reports[0]
    if not first.is_complete:
        return Check("runs", False, f"Failed while {report.get('stage', 'training')}. {first.error}")
    if not report["updates"]:
        return Check("runs", False, "No update was applied. Is the loss finite, and does the run have an epoch?")
    evaluation = "an evaluation, " if report["evaluates"] else ""
    return Check("runs", True, f"{report['updates']} updates, {evaluation}a save and a load.")


def learns(first: Launched) -> Check:
    if (finding := first.reports[0]["learns"]) is None:
        return Check("learns", True, "The parameters that get a gradient move.")
    name, cause = finding
    return Check("learns", False, f"{name} gets a gradient, and does not move. {cause}" if name else cause, part=name)


def split(first: Launched) -> Check:
    verdicts = [each["split"] for each in first.reports]
    holds, detail = min(verdicts, key=lambda verdict: [False, True, None].index(verdict[0]))
    return Check("split", holds, detail, part="loss" if holds is False else None)


def compared(name: str, first: Launched, other: Launched, agreement: str) -> Check:
    if not other.is_complete:
        return Check(name, False, f"That launch failed. {other.error}")
    found = []
    for expected, actual in zip(first.reports, other.reports, strict=True):
        by_step = {each["step"]: each for each in actual["records"]}
        start = min(by_step, default=0) if name == "resume" else 0
        for record in (each for each in expected["records"] if each["step"] >= start):
            if difference := _difference(record, by_step.get(record["step"], {})):
                found.append((record["step"], difference[0] != "batch", difference, record, expected, actual))
                break
    if not found:
        return Check(name, True, agreement)
    *_, (kind, part), record, expected, actual = min(found, key=lambda each: each[:2])
    before = [each for each in expected["records"] if each["step"] < record["step"]][-1:]
    now: Record = next((each for each in actual["records"] if each["step"] == record["step"]), {})
    suspects = _changed(record, now, "attributes")
    if name == "evaluation" and before and kind != "batch":  # what it has changed comes before the loss that shows it
        part = next(iter(_changed(before[0], actual.get("after_evaluation", {}), "tensors")), part)
    remedy = _REMEDIES.get((name, kind), _REMEDIES[name, ""])
    hint = f" These differ too: {', '.join(suspects[:4])}." if suspects else ""
    where = f"the {part}" if part in ("batch", "loss", "optimizer") else part
    return Check(
        name, False, f"Differs at update {record['update']}, in {where}. {remedy}{hint}", record["update"], part
    )


def with_forgotten(resume: Check, first: Launched, repeat: Launched, resumed: Launched) -> Check:
    """Adds the numbers that a resume has lost, though they have had no effect in these few updates."""
    if not resume.holds:
        return resume
    expected, repeated, actual = map(_last_record, (first, repeat, resumed))
    unsteady = _changed(expected, repeated, "attributes")  # such as a time
    if not (lost := [name for name in _changed(expected, actual, "attributes") if name not in unsteady]):
        return resume
    note = f"These start over, and need a state_dict if they matter later: {', '.join(lost[:4])}."
    return resume._replace(detail=f"{resume.detail} {note}")


def _last_record(launched: Launched) -> Record:
    return next(reversed(launched.reports[0]["records"]), {})


def _changed(expected: Record, actual: Record, key: str) -> list[str]:
    return [name for name, value in expected.get(key, {}).items() if actual.get(key, {}).get(name, value) != value]


def _difference(expected: Record, actual: Record) -> tuple[str, str] | None:
    """The kind and the name of the part that differs first."""
    for part in ("batch", "loss"):
        if not actual or expected.get(part) != actual.get(part):
            return part, part
    if tensors := _changed(expected, actual, "tensors"):
        return "tensor", tensors[0]
    if expected["optimizer"] != actual["optimizer"]:
        return "optimizer", "optimizer"
    return next((("hook", name) for name in _changed(expected, actual, "hooks")), None)
