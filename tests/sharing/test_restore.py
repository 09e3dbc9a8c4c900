"""`restore_path` against torch's own `load_state_dict`, and what it refuses."""

import warnings
from collections import OrderedDict
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.kit import data, make, run, same, script, torchrun
from trainer import CheckpointError, Classifier, SettingError, Trainer, TrainerArgs, TrainerConfig

JOB = {"task": Classifier(), "train_dataset": data()}


def restored(model, path="file.pt", **settings):
    return make(model, **JOB, restore_path=path, **settings).model


def old_weight_norm():
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(nn.Linear(4, 8)), nn.utils.parametrizations.weight_norm(nn.Linear(4, 8))


def hooked(hook, old):
    new = nn.Linear(4, 8)
    new.register_load_state_dict_pre_hook(lambda module, state, prefix, *_: hook(state, prefix))
    return old, new


def fusing():
    def fuse(state, prefix):
        for name in ("weight", "bias"):
            state[prefix + name] = torch.cat([state.pop(f"{prefix}{part}.{name}") for part in "01"])

    return hooked(fuse, nn.Sequential(nn.Linear(4, 3), nn.Linear(4, 5)))


def resizing():
    def resize(state, prefix):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].repeat(1, 2)

    return hooked(resize, nn.Linear(2, 8))


class Renamed(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")
        super()._load_from_state_dict(state, prefix, metadata, *others)


def renaming():
    return nn.ParameterDict({"kernel": torch.randn(8, 4), "bias": torch.randn(8)}), Renamed(4, 8)


TRANSLATIONS = [old_weight_norm, fusing, resizing, renaming]


@pytest.mark.parametrize("pair", TRANSLATIONS)
@pytest.mark.parametrize("way", ["plain", "safetensors", "from ddp", "compiled", "meta", "new head"])
def test_a_file_is_translated_as_load_state_dict_does(pair, way, warnings_of):
    old, expected = (nn.Sequential(each, nn.Linear(8, 1)) for each in pair())
    expected.load_state_dict(state := old.state_dict())
    if way == "safetensors":
        save_file(state, path := "file.safetensors")
    else:
        torch.save(nn.DataParallel(old).state_dict() if way == "from ddp" else state, path := "file.pt")
    with torch.device("meta" if way == "meta" else "cpu"):
        model = nn.Sequential(pair()[1], nn.Linear(8, 2 if way == "new head" else 1))
    if way == "compiled":
        model[0] = torch.compile(model[0], backend="eager")
    same(restored(model, path)[0], expected[0])
    assert len(warnings_of()) == (way == "new head")


def test_a_stored_version_decides_and_a_later_hook_sees_the_values():
    class Doubled(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *others):
            if metadata["version"] < 2:
                state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]
            super()._load_from_state_dict(state, prefix, metadata, *others)
            self.seen = self.weight.detach().clone()

    for source, factor in ((nn.Linear(4, 3), 2), (Doubled(4, 3), 1)):
        torch.save(source.state_dict(), "file.pt")
        same(restored(Doubled(4, 3)).seen, factor * source.weight.detach())


def parts(**widths):
    return nn.Sequential(OrderedDict({name: nn.Linear(width, 10, bias=False) for name, width in widths.items()}))


@pytest.mark.parametrize(
    ("in_file", "in_model", "skip", "is_refused"),
    [
        ({"encoder": 9, "head": 1}, {"backbone": 9, "head": 1}, [], True),
        ({"body": 4, "head": 5}, {"body": 4, "head": 6}, [], True),
        ({"body": 4, "head": 5}, {"body": 4, "head": 6}, ["head"], False),
        ({"body": 4, "head": 5}, {"body": 4, "head": 6}, ["h*.weight"], False),
        ({"body": 5, "head": 5}, {"body": 5, "head": 6}, [], False),
        ({"body": 1, "decoder": 9}, {"body": 1}, [], False),
        ({"body": 1}, {"body": 1, "added": 9}, [], False),
        ({"body": 1, "old": 9}, {"body": 1, "new": 9}, ["old"], False),
        ({"body": 1, "old": 9, "head": 50}, {"body": 1, "new": 9, "head": 50}, ["head"], True),
    ],
)
def test_under_half_of_both_is_refused(in_file, in_model, skip, is_refused):
    source, model = parts(**in_file), parts(**in_model)
    torch.save(source.state_dict(), "file.pt")
    if is_refused:
        [missing] = (name for name in in_model if in_model[name] != in_file.get(name))
        with pytest.raises(CheckpointError, match=rf"Not loaded: {missing}\.weight.*restore_skip"):
            restored(model, restore_skip=skip)
    else:
        same(restored(model, restore_skip=skip).body, source.body)


@pytest.mark.parametrize("settings", [{"restore_skip": ["head"]}, {"reinit_layers": ["ead.w"]}], ids=str)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_skipped_tensors_stay_as_they_are(settings, device, warnings_of):
    @dataclass
    class Config(TrainerConfig):
        reinit_layers: list[str] = field(default_factory=list)

    source = parts(body=1, head=9)
    nn.init.constant_(source.head.weight, 7)
    torch.save(source.state_dict(), "file.pt")
    model = parts(body=1, head=9).to(device)
    Trainer(TrainerArgs(restore_path="file.pt"), Config(dashboard_logger="none", **settings), model=model, **JOB)
    same(model.body, source.body)
    assert 0 < model.head.weight.abs().max() < 1 and warnings_of() == []


def test_a_pattern_that_matches_nothing_is_refused():
    torch.save(parts(body=1, head=1).state_dict(), "file.pt")
    with pytest.raises(SettingError, match=r"'haed', which matches no tensor.*head\.weight"):
        restored(parts(body=1, head=1), restore_skip=["haed"])


@pytest.mark.slow
@pytest.mark.preloaded
def test_hooks_and_skips_hold_under_sharding():
    command = script("""
        from safetensors.torch import save_file
        from tests.sharing.test_restore import TRANSLATIONS, restored

        for pair in TRANSLATIONS:
            torch.manual_seed(0)
            old, expected = (nn.Sequential(each, nn.Linear(8, 3)) for each in pair())
            expected.load_state_dict(old.state_dict())
            save_file(old.state_dict(), path := f"{pair.__name__}{os.environ['RANK']}.safetensors")
            with torch.device("meta"):
                model = nn.Sequential(pair()[1], nn.Linear(8, 3))
            restored(model, path, sharding="fsdp", restore_skip=["1.bias"])
            *loaded, bias = (each.full_tensor() for each in model.state_dict().values())
            same(loaded, list(expected.state_dict().values())[:-1])
            assert bias.isfinite().all() and not bias.equal(old[1].bias)
    """)
    run([*torchrun(2), command[1]])
