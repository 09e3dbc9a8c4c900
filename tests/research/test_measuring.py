"""Evaluating by a function, metrics as functions and arrays, predictions and images."""

import functools
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.kit import data, fit, loss_of, make, net, same
from trainer import Classifier, Regressor, SettingError
from trainer.export import curves
from trainer.hooks import EMAHook, LambdaHook
from trainer.logging import BaseDashboardLogger

JOB = {"task": Classifier(), "train_dataset": data()}


# evaluate_fn


@pytest.mark.parametrize("with_data", [False, True])
def test_it_sees_the_average_in_eval_mode_and_its_number_may_be_the_target(with_data):
    def measure(trainer):
        assert not (trainer.model.training or torch.is_grad_enabled())
        same(trainer.model[0].weight, trainer.get_hook(EMAHook).averaged_weights()["0.weight"])
        return {"fid": torch.tensor(abs(trainer.epochs_done - 1.0)) + torch.rand(()) / 9}

    given = {"eval_dataset": data() if with_data else None, "target_loss": "fid", "target_mode": "min", "epochs": 3}
    trainer = fit(net(0.2), **JOB, **given, evaluate_fn=measure, hooks=[EMAHook(0.5)])
    assert (trainer.best["epoch"], "loss" in trainer.history[0]["eval"]) == (1, with_data)
    assert trainer.evaluate()["fid"] > 2 and len(list(filter(None, trainer.load_csv_logs()["eval/fid"]))) == 3
    same(trainer.model, fit(net(0.2), **JOB, epochs=3).model)


@pytest.mark.parametrize(
    ("more", "steps"), [({"run_eval_steps": 4}, [4, 6]), ({"max_updates": 3}, [3]), ({"dry_run": 2}, [2])]
)
def test_one_that_only_draws_leaves_the_best_model_to_the_training_loss(more, steps, warnings_of):
    seen = []
    trainer = fit(net(), **JOB, **more, evaluate_fn=lambda trainer: seen.append(trainer.total_steps_done))
    assert seen == steps and warnings_of() == []
    assert trainer.best["value"] == trainer.history[0]["train"]["loss"]


def test_one_of_another_form_is_refused():
    with pytest.raises(SettingError, match="evaluate_fn"):
        make(net(), **JOB, evaluate_fn=lambda: {})
    with pytest.raises(TypeError, match="dict of numbers"):
        make(net(), **JOB, evaluate_fn=lambda trainer: 0.5).evaluate()


# Metrics


def test_a_function_is_called_once_with_the_whole_set():
    def margin(logits, labels):
        calls.append((logits, labels))
        return logits.max()

    calls, model = [], net()
    assert "margin" in make(model, task=Classifier(), metrics=[margin], eval_batch_size=3).evaluate(data())
    same(calls, [(model(data().tensors[0]), data().tensors[1])], exact=False)


def test_one_of_scikit_learn_gets_the_labels_first():
    model, (x, _) = nn.Linear(4, 1), data().tensors
    means = make(model, task=Regressor(), metrics={"r2": r2_score}).evaluate(TensorDataset(x, x[:, :1]))
    assert means["r2"] == pytest.approx(r2_score(x[:, :1], model(x).detach()), rel=1e-5)


@pytest.mark.parametrize("form", [lambda x: x, np.asarray, torch.Tensor.tolist])
def test_an_array_stays_whole_for_the_caller_and_hooks_and_is_not_printed(form, caplog):
    def confusion(logits, labels):
        return form(torch.bincount(3 * labels + logits.argmax(1), minlength=9).view(3, 3))

    seen = []
    hook = LambdaHook(after_valid=lambda trainer: seen.append(trainer.result["confusion"]))
    trainer = fit(net(), **JOB, eval_dataset=data(), metrics=[confusion], hooks=[hook])
    matrix = trainer.evaluate()["confusion"]
    assert np.shape(matrix) == (3, 3) and np.asarray(matrix).sum() == 22 and np.array_equal(seen[0], matrix)
    assert "confusion" not in caplog.text + str(trainer.history) + str(trainer.keep_avg_eval.avg_values)


def test_an_inner_key_with_the_metrics_name_keeps_it():
    def precision(logits, labels):
        return {"map": 0.5, "map_50": torch.tensor(0.75), "mar": 0.25, "classes": torch.arange(3)}

    trainer = fit(net(), **JOB, eval_dataset=data(), metrics={"map": precision}, target_loss="map", target_mode="max")
    assert list(trainer.history[0]["eval"].items())[2:] == [("map", 0.5), ("map_50", 0.75), ("map_mar", 0.25)]


@pytest.mark.parametrize("sets", [data(), {"news": data(), "a/b": data()}], ids=["one", "named"])
def test_a_slash_in_a_name_is_no_evaluation_set(sets):
    def step(batch, trainer):
        return dict.fromkeys(("loss", "aux/loss", "rewards/margin"), loss_of(trainer.model, batch))

    trainer = fit(net(), train_step=step, train_dataset=data(), eval_dataset=sets)
    rows = [json.loads(each) for each in Path(trainer.output_path, "metrics.jsonl").read_text().splitlines()]
    lines = {"train", "eval", *(f"eval {name}" for name in (sets if isinstance(sets, dict) else ()))}
    for found in (curves.from_rows(rows), curves.from_history(trainer.history)):
        panels = {name: set(each) for name, each in found.items() if curves.is_result(name)}
        assert panels == dict.fromkeys(("loss", "aux/loss", "rewards/margin"), lines)


# Predictions

IMAGES = [torch.randn(3, height, width) for height, width in [(4, 5), (6, 4), (4, 5), (3, 3), (3, 3), (3, 3), (7, 7)]]


class OnLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 2, 1)

    def forward(self, images):
        return [{"map": self.layer(each)} for each in images]


def test_predict_step_takes_the_place_of_forward():
    model = net(0.5)
    trainer = make(model, predict_step=lambda batch, trainer: {"hidden": trainer.model[:3](batch[0]), "y": batch[1]})
    same(trainer.predict(data()), {"hidden": model.eval()[:3](data().tensors[0]), "y": data().tensors[1]}, exact=False)


@pytest.mark.parametrize("size", [1, 3, 16])
def test_images_of_different_sizes_are_predicted_in_their_order(size):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    trainer, dense = make(model, eval_batch_size=size), make(model[0], eval_batch_size=size)
    same(trainer.predict(IMAGES), torch.cat([model(each[None]) for each in IMAGES]), exact=False)
    same(trainer.predict([(each, 0) for each in IMAGES]), trainer.predict(IMAGES))
    same(dense.predict(IMAGES), [model[0](each) for each in IMAGES], exact=False)


@pytest.mark.parametrize("size", [1, 3, 16])
@pytest.mark.parametrize("step", [None, lambda images, trainer: trainer.model(images)])
def test_a_model_that_takes_a_list_gets_all_of_it(size, step):
    trainer = make(model := OnLists(), eval_batch_size=size, predict_step=step)
    for images in (IMAGES, DataLoader(IMAGES, size, collate_fn=list)):
        same(trainer.predict(images), model(IMAGES), exact=False)


# Images


def logged(images):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    hook = LambdaHook(after_epoch=lambda trainer: trainer.log_images("seen", images))
    trainer = fit(net(), **JOB, hooks=[hook], dashboard_logger="tensorboard")
    (event,) = EventAccumulator(str(trainer.output_path)).Reload().Images("seen")
    assert event.step == 6
    return np.array(PIL.Image.open(io.BytesIO(event.encoded_image_string)))


PIXELS = torch.randint(256, (3, 5, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PIXELS[:, 0, :2] = torch.tensor([0, 255])


@pytest.mark.parametrize(
    "images",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS[None] / 127.5 - 1,
        PIXELS.permute(1, 2, 0).numpy(),
        [(PIXELS / 255).requires_grad_()],
    ],
)
def test_an_image_arrives_as_it_is(images):
    assert np.array_equal(logged(images), PIXELS.permute(1, 2, 0))


def test_several_become_a_grid():
    grid = logged(torch.arange(5)[:, None, None, None].expand(5, 1, 2, 3))
    assert grid.shape == (6, 13, 3) and grid[::4, ::5, 0].tolist() == [[0, 64, 128], [191, 255, 128]]


def test_a_dashboard_of_the_users_gets_a_figure():
    class Own(BaseDashboardLogger):
        def add_figure(self, title, figure, step):
            figures.append(figure)

    figures, hook = [], LambdaHook(after_epoch=lambda trainer: trainer.log_images("seen", PIXELS))
    fit(net(), **JOB, hooks=[hook], dashboard_logger=Own())
    assert np.array_equal(figures[0].images[0].get_array(), PIXELS.permute(1, 2, 0))


def test_a_dry_run_sends_nothing_and_still_refuses_what_is_no_image():
    trainer = make(net(), **JOB, dashboard_logger="tensorboard", dry_run=1)
    trainer.log_images("seen", PIXELS)
    trainer.dashboard_logger.writer.add_image("seen", PIXELS, 0)
    trainer.fit()
    assert list(Path(trainer.output_path).glob("events.out*")) == []
    with pytest.raises(ValueError, match=r"\[2, 7, 5, 5\]"):
        trainer.log_images("seen", torch.zeros(2, 7, 5, 5))


# What users hand over


def test_objects_and_partial_functions_may_come_in_a_list():
    from torchmetrics import MeanAbsoluteError

    model, (x, _) = nn.Linear(4, 1), data().tensors
    metrics = [MeanAbsoluteError(), functools.partial(r2_score, force_finite=True)]
    means = make(model, task=Regressor(), metrics=metrics).evaluate(TensorDataset(x, x[:, :1]))
    assert means["MeanAbsoluteError"] == pytest.approx((model(x) - x[:, :1]).abs().mean().item())
    assert means["r2_score"] == pytest.approx(r2_score(x[:, :1], model(x).detach()))


def test_two_metrics_of_one_name_are_refused():
    with pytest.raises(SettingError, match="Pass a dict"):
        make(net(), **JOB, metrics=[lambda x, y: 0, lambda x, y: 1])


def test_a_function_gets_float32_in_the_shape_of_the_labels():
    model, (x, _) = nn.Linear(4, 1), data().tensors
    metrics = {"gap": lambda predictions, labels: np.abs(predictions.numpy() - labels.numpy()).mean()}
    trainer = make(model, task=Regressor(), metrics=metrics, mixed_precision=True, precision="bf16")
    expected = (model(x)[:, 0] - x[:, 0]).abs().mean().item()
    assert trainer.evaluate(TensorDataset(x, x[:, 0]))["gap"] == pytest.approx(expected, rel=0.01)


def test_other_data_is_measured_without_evaluate_fn():
    trainer = make(net(), **JOB, evaluate_fn=lambda trainer: {"distance": torch.ones(1)})
    assert trainer.evaluate() == {"distance": 1.0}
    assert "distance" not in trainer.evaluate(data())


def test_the_scalars_of_a_predict_step_are_kept():
    trainer = make(net(), **JOB, predict_step=lambda batch, _: {"sum": batch[0].sum(), "id": 7}, eval_batch_size=1)
    found = trainer.predict(data(3))
    assert (found["sum"].tolist(), found["id"]) == (data(3).tensors[0].sum(1).tolist(), [7] * 3)
