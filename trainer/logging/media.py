"""Copies of figures, audio, weights and settings, in forms that any thread and any dashboard can take."""

import contextlib
import copy
import dataclasses
import io
import math
import os
import sys
import tempfile
import wave
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.core import storage
from trainer.settings.privacy import REMOVED, shareable, without_secrets
from trainer.settings.values import as_data

MOST_CHANNELS = 8
HISTOGRAM_BINS = 64


@dataclasses.dataclass(frozen=True)
class Picture:
    """A figure that has been drawn, so that sending it needs no matplotlib."""

    png: bytes

    def image(self) -> Any:
        import PIL.Image

        return PIL.Image.open(io.BytesIO(self.png)).convert("RGB")


def draw(figure: Any) -> Picture:
    """Draw a matplotlib figure, and close it as TensorBoard's own writer does."""
    if isinstance(figure, Picture):
        return figure
    if not hasattr(figure, "savefig"):
        raise TypeError(f"A figure must be a matplotlib Figure, not {type(figure).__name__}.")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    _close(figure)
    return Picture(buffer.getvalue())


def copy_figure(figure: Any) -> Any:
    """A figure that shares nothing with the caller's, and that pyplot does not know."""
    _close(figure)  # first, or the copy would register with pyplot too
    return copy.deepcopy(figure)


def _close(figure: Any) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is not None and isinstance(figure, pyplot.Figure):
        pyplot.close(figure)


def copy_array(values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.array(values)


def samples(audio: Any) -> NDArray[np.float32]:
    """Audio as (frames, channels) in [-1, 1]. Channels may come first or last; integers are taken as PCM."""
    array = np.atleast_1d(copy_array(audio).squeeze())
    if array.ndim > 2 or array.size == 0 or (array.ndim == 2 and min(array.shape) > MOST_CHANNELS):
        raise ValueError(f"Audio must be one clip, of shape (frames,) or (channels, frames), not {array.shape}.")
    if array.dtype == np.uint8:
        array = array / 128 - 1
    elif array.dtype in (np.int16, np.int32):
        array = array / -float(np.iinfo(array.dtype).min)
    array = array.reshape(len(array), -1)
    if array.shape[0] < array.shape[1]:
        array = array.T
    return np.ascontiguousarray(np.nan_to_num(array).clip(-1, 1), dtype=np.float32)


def wav(audio: Any, sample_rate: int) -> bytes:
    frames = samples(audio)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(frames.shape[1])
        file.setsampwidth(2)
        file.setframerate(int(sample_rate))
        file.writeframes((frames * 32767).round().astype(np.int16).tobytes())
    return buffer.getvalue()


@dataclasses.dataclass(frozen=True)
class Spread:
    """How one parameter's values are spread. `counts` are equal bins from `low` to `high`, if all are finite."""

    low: float
    high: float
    mean: float
    std: float
    counts: list[float]


def spreads(model: torch.nn.Module) -> dict[str, Spread]:
    """Summarise each parameter on its own device, so that only a few numbers are copied."""
    found = {}
    for name, parameter in model.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta or parameter.numel() == 0:
            continue
        values = parameter.detach()
        values = (values.abs() if values.is_complex() else values).float().flatten()
        low, high, mean, std = torch.stack([*values.aminmax(), values.mean(), values.std(correction=0)]).tolist()
        counts: list[float] = []
        if low == high and math.isfinite(low):
            counts = [values.numel()]
        elif math.isfinite(high - low):
            # On the CPU, because deterministic mode forbids histc on a GPU.
            counts = values.cpu().histc(HISTOGRAM_BINS, low, high).tolist()
        found[name] = Spread(low, high, mean, std, counts)
    return found


def copy_weights(model: torch.nn.Module) -> torch.nn.Module:
    """A module with the same parameter names and values. `deepcopy` fails on models that keep activations."""
    root = torch.nn.Module()
    for name, parameter in model.named_parameters():
        *path, leaf = name.split(".")
        holder = root
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, torch.nn.Module())
            holder = holder.get_submodule(part)
        twin = torch.nn.Parameter(parameter.detach().to("cpu", copy=True), parameter.requires_grad)
        if parameter.grad is not None:
            twin.grad = parameter.grad.detach().to("cpu", copy=True)
        holder.register_parameter(leaf, twin)
    return root


def config_data(config: Any) -> dict[str, Any]:
    """What a dashboard may see of some settings. A mapping has no marks, and someone chose to log it."""
    is_marked = dataclasses.is_dataclass(config)
    data: dict[str, Any] = shareable(as_data(config), config) if is_marked else without_secrets(as_data(config))
    return data


def copy_config(config: Any) -> Any:
    """The same as an object of the config's class, with a placeholder for what is held back."""
    return _filled_like(config, config_data(config))


def _filled_like(config: Any, data: Any) -> Any:
    if not (dataclasses.is_dataclass(config) and hasattr(config, "__dict__") and isinstance(data, dict)):
        return data
    twin: Any = object.__new__(type(config))
    for name in (each.name for each in dataclasses.fields(config)):
        vars(twin)[name] = _filled_like(vars(config).get(name), data.get(name, REMOVED))
    return twin


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in data.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value})
    return flat


@contextlib.contextmanager
def as_file(name: str, data: bytes) -> Iterator[Path]:
    """For the dashboards that take media only as a file."""
    with tempfile.TemporaryDirectory(prefix="trainer-") as folder:
        path = Path(folder, name)
        path.write_bytes(data)
        yield path


@contextlib.contextmanager
def on_disk(source: storage.Location) -> Iterator[Path]:
    """A local path to a file or folder, fetched for the while if it is at a URL."""
    if not (storage.is_file(source) or storage.is_folder(source)):
        raise FileNotFoundError(f"There is no file or folder {storage.without_credentials(os.fspath(source))}.")
    if not storage.is_remote(source):
        yield Path(storage.normalise(source))
        return
    with tempfile.TemporaryDirectory(prefix="trainer-") as folder:
        path = Path(folder, storage.split(source)[1])
        _fetch(source, path)
        yield path


def _fetch(source: storage.Location, target: Path) -> None:
    if storage.is_file(source):
        storage.copy(source, target)
        return
    for name in storage.names(source):
        _fetch(storage.join(source, name), target / name)


def size(item: Any) -> int:
    """The bytes that a copy holds. A figure that is not drawn yet gets a guess."""
    return len(item.png) if isinstance(item, Picture) else int(getattr(item, "nbytes", 2 << 20))
