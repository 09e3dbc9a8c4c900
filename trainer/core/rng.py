"""The global random generators: torch's, NumPy's and Python's."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from trainer.core import batches
from trainer.core.table import Stateful

CPU = torch.device("cpu")
_MT19937_WORDS = 624


def derive_seed(*parts: object) -> int:
    """A seed that depends on its parts alone. `hash` would differ between processes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_all(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        getattr(module, "manual_seed_all", module.manual_seed)(seed)


def capture(device: torch.device = CPU) -> dict[str, Any]:
    return {
        "torch": torch.default_generator.get_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
        **_of_devices(device),
    }


def _of_devices(device: torch.device) -> dict[str, Any]:
    """A model may be spread over all that the process sees. Reading a generator opens no context on its device."""
    if device.type == "cpu":
        return {}
    module = torch.get_device_module(device)
    others = (index for index in range(module.device_count()) if index != device.index)
    of_others = {f"{device.type}:{index}": module.get_rng_state(index) for index in others}
    return {device.type: module.get_rng_state(device), **of_others}


def _restore_devices(state: dict[str, Any], device: torch.device) -> None:
    if device.type != "cpu" and device.type in state:
        module = torch.get_device_module(device)
        for index in range(module.device_count()):
            if (name := f"{device.type}:{index}") in state:
                module.set_rng_state(state[name], index)
        module.set_rng_state(state[device.type], device)


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    _restore_devices(state, device)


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


class RngSnapshot:
    """A place in the global generators to go back to."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._state = capture(device)

    def restore(self) -> None:
        restore(self._state, self._device)

    def state_dict(self) -> dict[str, Any]:
        """As `capture` gave it then."""
        return self._state

    def moved_since(self, earlier: "RngSnapshot") -> set[str]:
        """The names of the generators that stand elsewhere."""
        return {name for name, state in self._state.items() if not _is_same(state, earlier._state[name])}

    def restore_only(self, names: set[str]) -> None:
        if names:
            restore(RngSnapshot(self._device)._state | {name: self._state[name] for name in names}, self._device)


class TorchGenerators:
    """A place in torch's generators alone, which is quick enough to take before each update."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_cpu = torch.default_generator.get_state()
        self._on_devices = _of_devices(device)

    def restore(self) -> None:
        torch.set_rng_state(self._on_cpu)
        _restore_devices(self._on_devices, self._device)


def _is_same(state: Any, other: Any) -> bool:
    if state is other:
        return True
    if isinstance(state, dict):
        return state.keys() == other.keys() and all(_is_same(state[key], other[key]) for key in state)
    return state == other if isinstance(state, tuple) else np.array_equal(state, other)


def has_dropout_of_cudnn(modules: Sequence[torch.nn.Module], device: torch.device) -> bool:
    """cuDNN keeps the state of a recurrent layer's dropout to itself, and derives it anew when the generator is set."""
    layers = (each for module in modules for each in module.modules() if isinstance(each, torch.nn.RNNBase))
    is_cudnn = device.type == "cuda" and torch.backends.cudnn.enabled
    return is_cudnn and any(each.dropout and each.num_layers > 1 for each in layers)


class GlobalGenerators(Stateful):
    """The run's place in the global generators. The script has its own, and gets it back whenever a call returns.

    Otherwise each model that a script builds after a run would start from the same "random" weights.
    """

    def __init__(self, device: torch.device, seed_for: Callable[[int], int]) -> None:
        self._device = device
        self._seed_for = seed_for  # a process that the saved run did not have, by its rank
        self._paused: dict[str, Any] | None = None
        self._is_in_use = False
        self._left_to_script: dict[str, Any] | None = None  # while the script may still seed the run
        self._was_loaded = False  # and not used since
        self._seeded: dict[str, int] | None = {}  # a checksum of each state last taken over. An old file has none.
        self._branches = (0, 0)  # the last seed that was branched off from, and how often

    @contextlib.contextmanager
    def in_use(self, open_to_seeding: bool = True) -> Iterator[None]:
        """With `open_to_seeding`, a generator that the script seeds before the next block is the run's in that one."""
        if self._is_in_use:
            yield
            return
        scripts = capture(self._device)
        if self._paused is not None and self._left_to_script is not None:
            self._paused = self._paused | self._take_over(_newly_seeded(scripts, self._left_to_script), open_to_seeding)
        self.resume()
        self._is_in_use = True
        try:
            yield
        finally:
            self._paused = self._paused or capture(self._device)
            self._is_in_use = False
            self._left_to_script = scripts if open_to_seeding else None
            restore(scripts, self._device)

    def _take_over(self, seeded: dict[str, Any], is_own_loop: bool) -> dict[str, Any]:
        """A script that is run again repeats the seed that the loaded run has had. Only a further one counts."""
        sums = {name: batches.fingerprint(state) for name, state in seeded.items()}
        if self._was_loaded:
            earlier = self._seeded if is_own_loop and self._seeded is not None else sums
            sums = {name: each for name, each in sums.items() if each != earlier.get(name)}
        self._seeded = (self._seeded or {}) | sums
        return {name: seeded[name] for name in sums}

    def callers(self, rank: int) -> contextlib.AbstractContextManager[None]:
        """For a block that draws anew each time. A caller inside the run gets numbers that a continued run gets too."""
        if not self._is_in_use:
            return contextlib.nullcontext()
        seed = self._seed_for(rank)
        self._branches = (seed, self._branches[1] + 1 if seed == self._branches[0] else 0)
        return isolated(derive_seed(*self._branches), self._device)

    def resume(self) -> None:
        if self._paused is not None:
            restore(self._paused, self._device)
            self._paused = None
            self._was_loaded = False

    def state_dict(self) -> dict[str, Any]:
        return {**(self._paused or capture(self._device)), "seeded": self._seeded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes effect at `resume`, or when the generators are next in use."""
        self._paused = state
        self._seeded = state.get("seeded")
        self._was_loaded = True

    def reshard(self, states: Sequence[dict[str, Any]], rank: int) -> None:
        self.load_state_dict(states[0] | {"seeded": None})
        if rank:
            with isolated(self._seed_for(rank), self._device):
                self._paused = capture(self._device)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        with isolated(device=self._device):
            yield


def _newly_seeded(now: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """The states of the generators that were seeded between two captures, and not merely drawn from."""
    seeded: dict[str, Any] = {}
    before, after = (torch.Generator().set_state(each["torch"]) for each in (earlier, now))
    is_fresh = torch.equal(now["torch"], torch.Generator().manual_seed(after.initial_seed()).get_state())
    if not torch.equal(now["torch"], earlier["torch"]) and (is_fresh or before.initial_seed() != after.initial_seed()):
        seeded |= {name: state for name, state in now.items() if name not in ("numpy", "python")}
    # A twister that has just been seeded stands at the end of its words.
    # Its first word is NumPy's seed, or Python's top bit.
    words = now["python"][1]
    if words != earlier["python"][1] and (words[0], words[-1]) == (1 << 31, _MT19937_WORDS):
        seeded["python"] = now["python"]
    twister = now["numpy"]["state"]
    if twister.get("pos") == _MT19937_WORDS and not np.array_equal(
        twister["key"], earlier["numpy"]["state"].get("key")
    ):
        fresh: Any = np.random.RandomState(twister["key"][0]).get_state()
        seeded |= {"numpy": now["numpy"]} if np.array_equal(twister["key"], fresh[1]) else {}
    return seeded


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
