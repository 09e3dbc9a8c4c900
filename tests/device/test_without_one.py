"""What concerns a GPU, and can be checked on the CPU."""

import copy
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kit import WAYS, by_hand, chunks, data, fit, free_port, loss_of, make, net, run, same, torchrun, written_as
from trainer import Classifier, SettingError, TrainerConfig
from trainer.core import rng, transfer
from trainer.data.batch import Batch
from trainer.engine.cutting import is_out_of_memory
from trainer.parallel import environment, processes, rendezvous
from trainer.probes.gradients import GradientMeter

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
def test_one_gpu_for_two_processes_is_refused(launcher, indices, is_refused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index))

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


@pytest.mark.parametrize("count", [2, 3])
def test_nccl_is_shut_down_only_if_all_processes_are_leaving(launcher, count, monkeypatch):
    monkeypatch.setattr(processes, "_EXIT_PAUSES", 20)
    assert on_each(2, lambda rank: processes._are_all_leaving(launcher.connect(), count)) == [count == 2] * 2


@pytest.mark.parametrize(("visible", "expected"), [(1, 0), (4, 3)])
def test_a_process_that_sees_only_its_own_gpu_takes_that(visible, expected, monkeypatch):
    for name, value in {"is_available": True, "device_count": visible, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert environment.choose_device(TrainerConfig(device="cuda"), None, None, True).index == expected


def test_a_plain_srun_is_refused_unless_the_tasks_are_meant_to_be_separate(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(SettingError, match="WORLD_SIZE=1"):
        written_as("task", net(), train_dataset=data())
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert not written_as("task", net(), train_dataset=data()).is_distributed


def test_coquis_models_stay_on_the_cpu_of_a_mac(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert written_as("model", net(), train_dataset=data()).device.type == "cpu"
    with pytest.raises(SettingError, match="mps"):  # which it has chosen, and this machine lacks
        written_as("task", net(), train_dataset=data())


def test_a_run_folders_name_suits_windows_and_an_earlier_one_is_still_found():
    job = {"train_dataset": data(), "run_name": 'a<b>?*"|c', "auto_resume": True}
    (first := written_as("task", net(), **job, max_updates=2)).fit()
    assert first.output_path.name.startswith("a_b_____c-")
    earlier = first.output_path.rename(str(first.output_path).replace("a_b_____c", job["run_name"]))
    assert written_as("task", net(), **job).output_path == earlier


def test_the_generators_of_all_visible_gpus_are_seeded_and_kept(monkeypatch):
    generators = [torch.Generator() for _ in range(3)]
    stand_ins = {
        "device_count": lambda: 3,
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in generators],
        "get_rng_state": lambda device: generators[getattr(device, "index", device)].get_state(),
        "set_rng_state": lambda state, device: generators[getattr(device, "index", device)].set_state(state),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)

    def draws():
        return [torch.rand((), generator=each).item() for each in generators]

    with rng.isolated(7, CUDA):
        saved, quick, first = rng.capture(CUDA), rng.TorchGenerators(CUDA), draws()
        for restore in (lambda: rng.restore(saved, CUDA), quick.restore):
            restore()
            assert draws() == first == [first[0]] * 3


def test_the_check_and_the_replay_take_gradients_without_tf32_and_cudnn():
    def step(batch, trainer):
        seen.append((torch.backends.cudnn.enabled, torch.get_float32_matmul_precision()))
        return {"loss": loss_of(trainer.model, batch)}

    seen, trainer = [], make(net(), train_step=step, train_dataset=data())
    meter = GradientMeter(trainer._parts)
    torch.set_float32_matmul_precision("medium")
    try:
        with meter.opened():
            meter.measure([Batch(list(data().tensors))])
        step(data().tensors, SimpleNamespace(model=net()))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [(False, "highest"), (True, "medium")]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.calls.append((operation.__name__.partition(".")[0], arguments))
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0.1}, {"weight": torch.tensor([1.0, 2.0, 5.0])}])
def test_labels_of_tokens_and_pixels_need_no_kernel_that_cuda_refuses_as_nondeterministic(shape, settings):
    logits, labels = torch.randn(shape), torch.randint(3, (2, *shape[2:]))
    labels[0, 0] = -100
    with Operations() as operations:
        loss = Classifier(**settings).compute_loss(logits, labels)
    same(loss, nn.functional.cross_entropy(logits, labels, **settings), exact=False)
    assert [arguments[3] for name, arguments in operations.calls if name == "nll_loss2d_forward"] == [0]


def test_no_long_list_of_mixed_types_goes_to_one_kernel():
    model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(10))).bfloat16()
    batches = [[x.bfloat16(), y] for x, y in chunks(data(12), 4)]
    trainer = make(model, criterion=lambda x, y: nn.functional.cross_entropy(x.float(), y), train_loader=batches)
    with Operations() as operations:
        trainer.fit()
    lists = [arguments[0] for name, arguments in operations.calls if name in ("_foreach_copy_", "stack", "cat")]
    assert {len({each.dtype for each in own}) for own in lists if len(own) > 8} == {1}


def test_a_loss_that_lands_in_the_same_memory_each_time_has_the_true_mean():
    class Replayed(torch.autograd.Function):
        forward = staticmethod(lambda context, loss: output.data.copy_(loss).detach())
        backward = staticmethod(lambda context, gradient: gradient)

    def mean(wrap):
        step = lambda batch, trainer: {"loss": wrap(loss_of(trainer.model, batch))}  # noqa: E731
        return fit(net(), train_step=step, train_dataset=data()).history[0]["train"]["loss"]

    output = torch.zeros(())
    assert mean(Replayed.apply) == mean(lambda loss: loss)


@pytest.mark.slow
def test_the_sharded_job_of_the_gpu_tests_on_a_cpu():
    run([*torchrun(1), Path(__file__).with_name("in_a_group.py"), "cpu"])
