"""`trainer compare`: Put runs side by side, with the settings that differ."""

import argparse
from typing import Any

from trainer.cli import text
from trainer.cli.facts import describe
from trainer.cli.runs import Run, open_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="path", help="Run folders or checkpoints.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(options: argparse.Namespace) -> str:
    runs, facts, settings = open_runs(options.paths), [], []
    for each in runs:
        facts.append({"name": each.name, **describe(each)})
        settings.append(_settings(each))
        del each.saved  # one checkpoint in memory at a time
    # Bare weights have no settings, which must not make all of them differ.
    differing = {
        name: values
        for name, values in _by_name(settings).items()
        if len({repr(own.get(name)) for own in settings if own}) > 1
    }
    if options.json:
        return text.as_json({"runs": facts, "settings": differing})
    rows: list[list[Any]] = [["", *(each.name for each in runs)]]
    rows += [[name, *values] for name, values in _by_name([_results(each) for each in facts]).items()]
    rows += [[], ["Settings that differ:" if differing else "No setting differs."]]
    return text.table(rows + [[name, *map(_short, values)] for name, values in differing.items()])


def _results(facts: dict[str, Any]) -> dict[str, Any]:
    results = {name: facts[name] for name in ("parameters", "epochs", "steps")}
    if best := facts["best"]:
        results[f"best {best['name']}"] = best["value"]
    return results | {f"last {name}": value for name, value in facts["metrics"]["last"].items()}


def _settings(run: Run) -> dict[str, Any]:
    def flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in values.items():
            found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
        return found

    about, launch = run.part("about_model"), run.part("launch")
    settings = flat(run.part("config")) | flat(about.get("arguments", {}), "model.")
    # An optimizer that was passed as an object is not in the config.
    built = run.part("optimization").get("as_built", {})
    beside = {
        "model class": about.get("class"),
        "grad_accum_steps": launch.get("grad_accum_steps"),
        "processes": len(run.saved.get("processes", ())),
        "optimizer class": ", ".join(built.get("optimizers", ())),
        "optimizer lr": ", ".join(text.cell(group.get("lr")) for own in built.get("groups", ()) for group in own),
    }
    return settings | {name: value for name, value in beside.items() if value}


def _by_name(columns: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [own.get(name) for own in columns] for column in columns for name in column}


def _short(value: Any) -> str:
    shown = repr(value) if isinstance(value, float) else text.cell(value)  # rounding could hide the difference
    return shown if len(shown) <= 60 else shown[:28] + "..." + shown[-29:]
