"""What concerns a GPU, and can be checked on the CPU."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.kit import WAYS, by_hand, data, fit, free_port, net, same, written_as
from trainer import SettingError
from trainer.core import rng, transfer
from trainer.engine.cutting import is_out_of_memory
from trainer.parallel import rendezvous

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "Invalid buffer size: 18.75 GB",
    ],
)
def test_other_words_for_out_of_memory(message):
    assert is_out_of_memory(RuntimeError(message))


def test_doubles_become_floats_for_mps():
    class Staying(torch.Tensor):
        def to(self, device):
            return self

    batch = [torch.ones(1, dtype=kind).as_subclass(Staying) for kind in (torch.float64, torch.int64)]
    assert [each.dtype for each in transfer.to_device(batch, torch.device("mps"))] == [torch.float32, torch.int64]


def test_only_stacked_recurrent_layers_use_cudnns_dropout():
    layers = [nn.Sequential(nn.GRU(1, 1, 2, dropout=0.1)), nn.LSTM(1, 1, 2), nn.Dropout()]
    assert [rng.has_dropout_of_cudnn([each], CUDA) for each in layers] == [True, False, False]
    assert not rng.has_dropout_of_cudnn(layers, rng.CPU)


def test_fp16_weights_are_refused_with_a_scaler():
    with pytest.raises(SettingError, match="float32"):
        written_as("task", net(dtype=torch.float16), train_dataset=data(), mixed_precision=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", [WAYS[0], "optimize"])
def test_many_shapes_stay_compiled_in_the_same_way_after_a_resume(way, monkeypatch):
    real, calls, graphs = torch.compile, [], []

    def backend(graph, inputs):
        is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
        graphs.append(graph)
        return lambda *arguments: (calls.append(is_dynamic), graph(*arguments))[1]

    def job(**more):
        torch.compiler.reset()
        calls.clear()
        graphs.clear()
        trainer = written_as(way, net(), train_loader=batches, compile=True, **more)
        trainer.fit()
        return trainer

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    batches = [[each[:size] for each in data().tensors] for size in (*range(2, 16), 3)]
    continued = job(continue_path=job(max_updates=6).output_path)
    assert calls == [True] * 8 + [False]
    unbroken = job()
    assert (calls, len(graphs)) == ([False] * 4 + [True] * 10 + [False], 5)
    same(continued.model, unbroken.model)
    same(copy.deepcopy(unbroken.model), by_hand(net(), batches))


def on_each(count, work):
    """The result or error of `work(rank)`, on a thread for each rank."""
    results = [None] * count

    def attempt(rank):
        try:
            results[rank] = work(rank)
        except SettingError as error:
            results[rank] = error

    threads = [threading.Thread(target=attempt, args=[rank]) for rank in range(count)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    return results


@pytest.fixture
def launcher():
    port = free_port()
    server = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    return SimpleNamespace(server=server, connect=lambda: dist.TCPStore("127.0.0.1", port))


def test_each_attempt_gets_a_store_of_its_own(launcher):
    def join(rank):
        store = rendezvous.fresh_store(launcher.connect(), rank, 3)
        return store.add(f"rank {rank}", 1), store.add("all", 1)

    launcher.server.set("trainer/asks/1", "a worker that died while it was asking")
    for _ in range(3):
        own, together = zip(*on_each(3, join), strict=True)
        assert (own, sorted(together)) == ((1, 1, 1), [1, 2, 3])


@pytest.mark.parametrize(("indices", "is_refused"), [([1, 1], True), ([1, 0], False)])
def test_one_gpu_for_two_processes_is_refused(launcher, indices, is_refused):
    def join(rank):
        rendezvous.refuse_shared_gpu(launcher.connect(), rank, 2, torch.device("cuda", indices[rank]))

    assert ["same GPU" in str(each) for each in on_each(2, join)] == [is_refused] * 2


def test_a_failure_of_gloo_names_the_setting(monkeypatch):
    place = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "absent0"}
    for name, value in place.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(dist, "rendezvous", lambda url: iter([(dist.HashStore(), 0, 1)]))
    with pytest.raises(RuntimeError, match=r"GLOO_SOCKET_IFNAME.*It is absent0"):
        fit(net(), train_dataset=data())
