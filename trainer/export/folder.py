"""The files of an export: the weights, the model's config, the preprocessor and the training files."""

import csv
import dataclasses
import inspect
import io
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from torch import nn

from trainer.config import TrainerConfig
from trainer.core import storage
from trainer.core.weights import is_sharded, swapped_in
from trainer.errors import SettingError
from trainer.export import pretrained
from trainer.export import weights as export_weights
from trainer.export.install import files_in, staged
from trainer.export.weights import INFERENCE_FILE, MODEL_FILE, OPTIMIZER_FILE, SCHEDULER_FILE
from trainer.logging.files import CSV_FILE
from trainer.settings.privacy import shareable, without_secrets
from trainer.settings.values import NUMBER, as_data

log = logging.getLogger("trainer")

Cleaner = Callable[[Any], Any]


@dataclass(frozen=True)
class Names:
    """Where each part goes. Those after `subfolder` are inside it."""

    model: str = MODEL_FILE
    model_config: str = "config.json"
    subfolder: str = "train"
    config: str = "train_config.yaml"
    dataset_config: str = "dataset_config.yaml"
    optimizer: str = OPTIMIZER_FILE
    lr_scheduler: str = SCHEDULER_FILE
    state: str = "trainer_state.yaml"
    logs: str = CSV_FILE

    def __post_init__(self) -> None:
        taken = set()
        for part, name in vars(self).items():
            path = PureWindowsPath(name)  # it knows both kinds of separator
            if path.anchor or ".." in path.parts or not (path.parts or part == "subfolder"):
                raise SettingError(f"The export's {part} needs a name inside the folder, not {name!r}.")
            place = PurePosixPath("" if part in ("model", "model_config", "subfolder") else self.subfolder, name)
            if place in taken:
                raise SettingError(f"Two parts of the export are both named {name!r}.")
            taken.add(place)


@dataclass
class Contents:
    """A part that is None or empty gets no file."""

    weights: dict[str, Any] | None = None
    model: nn.Module | None = None  # for its own `save_pretrained`
    model_config: Any = None
    inference_state: Any = None
    preprocessor: Any = None
    config: Any = None
    dataset_config: Any = None
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    log_file: str | None = None
    described: Mapping[str, Any] | None = None  # in place of the model: what its checkpoint says of it
    put_weights: Callable[[Path], object] | None = None  # in place of `weights`: fills the folder with their files
    run_folder: str | None = None  # in place of the preprocessor


def summary_of(state: Mapping[str, Any], best: Mapping[str, Any] | None) -> dict[str, Any]:
    """What an export tells of a run's state."""
    kept = {name: state[name] for name in ("epoch", "steps_done", "updates_done", "samples_seen") if name in state}
    kept |= {"tokens_seen": state["tokens_seen"]} if state.get("tokens_seen") else {}
    best = best and {name: value for name, value in best.items() if name != "file"}
    return {**kept, "best": best, "history": state.get("history", [])}


def save(target: storage.Location, contents: Contents, names: Names) -> None:
    """Put an export at `target`, in place of any earlier one. Weights of the user's own stay, and are pointed out."""
    with staged(target) as folder:
        write(folder, contents, names)
        new = files_in(folder)
    others = [name for name in export_weights.files_of_weights(storage.names(target)) if name not in new]
    if others:
        log.warning("Other weights lie beside this export, and a loader may take them instead: %s", ", ".join(others))


def is_models_config(config: Any, model_config: Any) -> bool:
    """As in TTS. The model cannot be built without its text."""
    return dataclasses.is_dataclass(config) and isinstance(model_config, type(config))


def shareable_config(contents: Contents) -> Any:
    data = settings_as_data(contents.config)
    if is_models_config(contents.config, contents.model_config):
        return without_secrets(data)
    # Of a checkpoint's config, the class and its marks are not known.
    return shareable(data, contents.config if dataclasses.is_dataclass(contents.config) else TrainerConfig())


def write(folder: Path, contents: Contents, names: Names, redact: Cleaner = lambda data: data) -> None:
    """Fill an empty local folder, with no secret in it. `redact` takes out what else is not to be published."""

    def clean(data: Any) -> Any:
        return redact(without_secrets(data))

    if contents.put_weights is not None:
        contents.put_weights(folder)
    if contents.weights is not None:
        if contents.described:
            pretrained.write(folder, contents.described, contents.weights)
        else:
            _write_model(folder, contents, contents.weights, names, clean)
        if contents.run_folder:
            pretrained.copy_tokenizer(contents.run_folder, folder)
        _write_preprocessors(folder, contents.preprocessor, clean)
        for name in files_in(folder):
            # Other libraries note in their configs how they were loaded. A vocabulary must stay as it is.
            if name == names.model_config or re.search(r"config[^/]*\.(json|ya?ml)$", name):
                _clean_file(folder / name, clean)
    inner = folder / names.subfolder
    if contents.config is not None:
        _write_data(inner / names.config, redact(shareable_config(contents)))
    if (of_dataset := contents.dataset_config) is not None:
        _write_data(inner / names.dataset_config, redact(shareable(settings_as_data(of_dataset), of_dataset)))
    if contents.state:
        _write_data(inner / names.state, clean(as_data(contents.state)))
    for name, states in ((names.optimizer, contents.optimizers), (names.lr_scheduler, contents.schedulers)):
        if states:
            export_weights.write_torch(inner / name, clean(states[0] if len(states) == 1 else states))
    if contents.log_file is not None:
        _write_logs(inner / names.logs, contents.log_file, contents.state.get("steps_done", 0), clean)


def _clean_file(path: Path, clean: Cleaner) -> None:
    import yaml

    try:
        data = _read_data(path)
    except (ValueError, yaml.YAMLError):  # such as YAML with Python's own tags
        path.write_bytes(clean(path.read_bytes().decode(errors="surrogateescape")).encode(errors="surrogateescape"))
        return
    if (cleaned := clean(data)) != data:
        _write_data(path, cleaned)


def _write_model(folder: Path, contents: Contents, weights: dict[str, Any], names: Names, clean: Cleaner) -> None:
    config, own_config = contents.model_config, folder / Names.model_config
    saved_itself = contents.model is not None and bool(weights) and _save_pretrained(folder, contents.model, weights)
    if not saved_itself and hasattr(config, "save_pretrained"):
        config.save_pretrained(str(folder))
    (folder / "README.md").unlink(missing_ok=True)  # a library's template must not replace the user's card
    if own_config.exists() and names.model_config != own_config.name:
        data = _read_data(own_config)
        own_config.unlink()
        _write_data(folder / names.model_config, data)
    elif config is not None and not any(folder.glob("*config.json")):
        _write_data(folder / names.model_config, clean(settings_as_data(config)))
    if names.model != MODEL_FILE:
        for path in list(folder.glob("model*.safetensors*")):
            path.unlink()
    if names.model != MODEL_FILE or not any(folder.glob("*.safetensors")):
        export_weights.write(folder / names.model, weights)
    _write_for_own_loader(folder, contents.model, weights)
    if isinstance(contents.inference_state, dict) and contents.inference_state:
        export_weights.write_torch(folder / INFERENCE_FILE, _outer_text_cleaned(contents.inference_state, clean))


def _write_for_own_loader(folder: Path, model: Any, weights: dict[str, Any]) -> None:
    """A Hezar model names the two files that its `load` looks for."""
    names = [getattr(type(model), each, None) for each in ("model_filename", "config_filename")]
    if isinstance(names[0], str) and isinstance(names[1], str) and hasattr(getattr(model, "config", None), "save"):
        if not (folder / names[0]).exists():
            export_weights.write(folder / names[0], weights)
        model.config.save(str(folder), names[1])


def preprocessor_of(model: nn.Module) -> Any:
    """The model's own, if it can save itself. One that is a submodule is in the weights already."""
    own = getattr(model, "preprocessor", None)
    can_save = any(callable(getattr(own, name, None)) for name in ("save", "save_pretrained"))
    return own if can_save and not isinstance(own, nn.Module) else None


def _outer_text_cleaned(data: Any, clean: Cleaner) -> Any:
    """Lists and mappings further in are labels or vocabularies, in which a changed word would break the model."""
    if not isinstance(data, dict):
        return clean(data) if isinstance(data, str) else data
    texts = {name: value for name, value in data.items() if isinstance(value, str | PurePath)}
    return {name: value for name, value in data.items() if name not in texts} | dict(clean(texts))


def _save_pretrained(folder: Path, model: nn.Module, weights: dict[str, Any]) -> bool:
    save = getattr(model, "save_pretrained", None)
    if save is None:
        return False
    accepted = inspect.signature(save).parameters
    if "state_dict" in accepted or hasattr(model, "peft_config"):
        # Transformers would go back to the names of its older releases, which `restore_path` could not match.
        options = {"save_original_format": False} if "save_original_format" in accepted else {}
        is_derived = hasattr(model, "prompt_encoder")  # PEFT then runs the model, whatever the state_dict
        with swapped_in(model, weights if is_derived else None):
            save(str(folder), state_dict=dict(weights), **options)
    elif any(map(is_sharded, model.parameters())):  # it would write this process's shards
        return False
    else:
        with swapped_in(model, weights):
            save(str(folder))
    return True


def _write_preprocessors(folder: Path, given: Any, clean: Cleaner) -> None:
    # A mapping with numbers or words as its values is one preprocessor, such as a vocabulary.
    several = isinstance(given, Mapping) and not any(isinstance(each, str | int | float) for each in given.values())
    for key, each in given.items() if several else [("preprocessor", given)]:
        name = re.sub(r"[^\w-]", "_", str(key))
        with tempfile.TemporaryDirectory(prefix="trainer-") as scratch:
            own = Path(scratch, "files")  # not the scratch folder itself, whose private mode would be copied
            own.mkdir()
            if hasattr(each, "save_pretrained"):
                each.save_pretrained(str(own))
            elif hasattr(each, "to_str"):  # a bare `tokenizers.Tokenizer`
                (own / "tokenizer.json").write_text(each.to_str(), encoding="utf-8")
            elif hasattr(each, "state_dict"):
                export_weights.write_torch(own / name / "state.pt", each.state_dict())
            elif hasattr(each, "save"):
                (own / name).mkdir()
                each.save(str(own / name))
                if [path.name for path in (own / name).iterdir()] == ["preprocessor"]:
                    own = own / name  # it has made its folder itself, as Hezar's do
            elif dataclasses.is_dataclass(each) or isinstance(each, Mapping | list | tuple | str | int | float):
                _write_data(own / f"{name}.json", _outer_text_cleaned(as_data(each), clean))
            elif each is not None:
                log.warning("The export leaves out %s: it has no save_pretrained, state_dict or save method.", key)
            # `from_pretrained` looks at the top of the folder, but two tokenizers cannot both be there.
            clashes = any((folder / file).exists() for file in files_in(own))
            shutil.copytree(own, folder / name if clashes else folder, dirs_exist_ok=True)


def settings_as_data(settings: Any) -> Any:
    """A dataclass, a mapping, a namespace or a library's config, as plain data."""
    if isinstance(settings, Mapping) and not dataclasses.is_dataclass(settings):
        return as_data({name: settings_as_data(v) if isinstance(v, Mapping) else v for name, v in settings.items()})
    if not dataclasses.is_dataclass(settings):
        if hasattr(settings, "to_dict"):
            settings = settings.to_dict()
        elif hasattr(settings, "_asdict"):
            settings = settings._asdict()
        elif hasattr(settings, "__dict__"):
            settings = {name: value for name, value in vars(settings).items() if not name.startswith("_")}
    return as_data(settings)


def _read_data(path: Path) -> Any:
    import yaml

    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)


def _write_data(path: Path, data: Any) -> None:
    import yaml

    if path.suffix == ".json":
        text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    else:
        # Our own reader takes "1e-3" and "010" for numbers, so such text needs quotes that PyYAML would leave out.
        dumper: Any = type("Dumper", (yaml.SafeDumper,), {})
        dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"(?:{NUMBER.pattern}|None)$"), None)
        text = yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="backslashreplace"))


def _write_logs(path: Path, source: str, last_step: int, clean: Cleaner) -> None:
    text = storage.read_bytes(source).decode("utf-8-sig") if storage.is_file(source) else ""
    header, *rows = list(csv.reader(io.StringIO(text, newline=""))) or [["step", "epoch"]]
    # A run's log may reach further than the checkpoint that is exported.
    rows = [row for row in rows if row and row[0].isdecimal() and int(row[0]) <= last_step]
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [cell if NUMBER.fullmatch(cell) else clean(cell) for cell in row] for row in [header, *rows]
        )
