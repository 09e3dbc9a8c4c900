"""The global random generators: torch's, NumPy's and Python's."""

import contextlib
import ctypes
import functools
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
_MT19937_BYTES = 624 * 4 + 4  # the key and the position in it


def derive_seed(*parts: object) -> int:
    """A seed that depends on its parts alone. `hash` would differ between processes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_all(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def import_those_that_draw() -> None:
    """Call before seeding. A library that draws a number as it is imported would otherwise shift the generator at
    another step in a continued run. librosa imports this one when it loads its first clip."""
    with contextlib.suppress(ImportError):
        __import__("rich.style")


def capture(device: torch.device = CPU) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(legacy=False), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def isolated(seed: int | None = None, device: torch.device = CPU) -> Iterator[None]:
    """Let a block draw numbers, from `seed` if one is given, without a trace outside it."""
    outside = capture(device)
    if seed is not None:
        seed_all(seed, device)
    try:
        yield
    finally:
        restore(outside, device)


@functools.lru_cache(maxsize=1)
def _memory_of(twister: np.random.MT19937) -> Any:
    return (ctypes.c_char * _MT19937_BYTES).from_address(twister.ctypes.state_address)


_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_FIELD_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_PYTHONS_MEMORY = (ctypes.c_char * _FIELD_BYTES).from_address(id(_PYTHONS) + object.__basicsize__)  # only ever read


@functools.lru_cache(maxsize=1)
def _python_state(memory: bytes, spare_deviate: float | None) -> tuple[Any, ...]:
    """The arguments tell whether it has changed."""
    return random.getstate()


class RngSnapshot:
    """A place in the generators to go back to, cheap enough to take before every update.

    `np.random.get_state` alone costs a tenth of a small model's step, so the twister's bytes are copied instead.
    That leaves out the one normal deviate which NumPy may hold in reserve. `random.getstate` costs a third as much,
    and is called only once that generator has moved.
    """

    __slots__ = ("_device", "_numpy", "_on_device", "_python", "_torch", "_twister")

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = torch.default_generator.get_state()
        self._python = _python_state(_PYTHONS_MEMORY.raw, _PYTHONS.gauss_next)
        self._twister = twister = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._numpy = _memory_of(twister).raw if type(twister) is np.random.MT19937 else twister.state
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        random.setstate(self._python)
        if isinstance(self._numpy, bytes):
            _memory_of(self._twister).raw = self._numpy
        else:
            self._twister.state = self._numpy
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


def own_generators(owners: list[Any]) -> list[Any]:
    """The generators that these objects keep as attributes, each once."""
    kinds = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
    found = [value for owner in owners for value in getattr(owner, "__dict__", {}).values() if isinstance(value, kinds)]
    usable = [each for each in found if each is not torch.default_generator and type(each) is not random.SystemRandom]
    return list({id(each): each for each in usable}.values())


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
