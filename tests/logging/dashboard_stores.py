"""Readers for each vendor's own store, which share no code with the loggers, and known media to find there."""

import collections
import dataclasses
import io
import json
import os
import struct
import sys
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure

VENDORS = ["tensorboard", "mlflow", "clearml", "wandb", *["aim"] * (sys.version_info < (3, 13)), "trackio"]
EACH = [pytest.param(name, marks=() if name == "tensorboard" else pytest.mark.slow) for name in VENDORS]
TONE = 0.5 * np.sin(np.arange(800) / 5)


def red_figure():
    return Figure(figsize=(1, 0.5), dpi=64, facecolor="red")


def assert_media(stored, count, pictures=0):
    assert len(stored.images) - pictures == len(stored.audio) == count
    for data in stored.images:
        image = PIL.Image.open(io.BytesIO(data)).convert("RGB")
        assert image.size == (64, 32)
        np.testing.assert_allclose(image.getpixel((5, 5)), (255, 0, 0), atol=3)
    for data in stored.audio:
        with wave.open(io.BytesIO(data)) as clip:
            assert clip.getframerate() == 8000
            frames = np.frombuffer(clip.readframes(10_000), np.int16)
        np.testing.assert_allclose(frames / 32767, TONE, atol=1e-3)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "trainer" and each.levelname == "WARNING"]


@dataclasses.dataclass
class Stored:
    """`scalars` maps a name to (step, value) pairs. Images and audio are file contents, in no order."""

    scalars: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    images: list = dataclasses.field(default_factory=list)
    audio: list = dataclasses.field(default_factory=list)
    texts: list = dataclasses.field(default_factory=list)
    config: dict = dataclasses.field(default_factory=dict)
    artifacts: list = dataclasses.field(default_factory=list)


def read(vendor, folder, uri=None):
    ids = Path(folder, "dashboards.json")
    run_id = None if vendor == "tensorboard" else json.loads(ids.read_text())[vendor]
    stored = Stored()
    globals()[f"_{vendor}"](stored, Path(folder), run_id, uri)
    for points in stored.scalars.values():
        points.sort(key=lambda point: point[0])
    return stored


def _tensorboard(stored, folder, run_id, uri):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0, "audio": 0, "tensors": 0})
    tags = events.Reload().Tags()
    for tag in tags["scalars"]:
        stored.scalars[tag] = [(each.step, each.value) for each in events.Scalars(tag)]
    stored.images = [each.encoded_image_string for tag in tags["images"] for each in events.Images(tag)]
    stored.audio = [each.encoded_audio_string for tag in tags["audio"] for each in events.Audio(tag)]
    for tag in tags["tensors"]:
        for each in events.Tensors(tag):
            stored.texts.append(text := each.tensor_proto.string_val[0].decode())
            if tag == "config/text_summary":
                stored.config = json.loads(text)


def _mlflow(stored, folder, run_id, uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri if "://" in uri else f"sqlite:///{uri}/mlflow.db")
    for name in client.get_run(run_id).data.metrics:
        stored.scalars[name] = [(each.step, each.value) for each in client.get_metric_history(run_id, name)]
    (target := folder.parent / "downloaded").mkdir(exist_ok=True)
    files = Path(client.download_artifacts(run_id, "", str(target)))
    stored.images = [path.read_bytes() for path in files.glob("figures/**/*.png")]
    stored.audio = [path.read_bytes() for path in files.glob("audio/**/*.wav")]
    stored.texts = [path.read_text() for path in files.glob("text/**/*.txt")]
    stored.config = json.loads((files / "config.json").read_text())
    stored.artifacts = [str(path.relative_to(files)) for path in files.rglob("*") if path.is_file()]


def _clearml(stored, folder, run_id, uri):
    root = Path(os.environ["CLEARML_CACHE_DIR"], "offline", run_id)
    for line in (root / "metrics.jsonl").read_text().splitlines():
        for event in json.loads(line):
            if event["type"] == "training_stats_scalar":
                stored.scalars[event["metric"]].append((event["iter"], float(event["value"])))
    stored.images = [path.read_bytes() for path in root.glob("data/**/*") if path.suffix in (".png", ".jpeg")]
    stored.audio = [path.read_bytes() for path in root.glob("data/**/*.wav")]
    stored.texts = [each["msg"] for line in (root / "log.jsonl").read_text().splitlines() for each in json.loads(line)]
    task = json.loads((root / "task.json").read_text())
    stored.config = {name: each["value"] for name, each in task["hyperparams"]["config"].items()}
    stored.artifacts = [each["key"] for each in task["execution"].get("artifacts") or ()]


def _wandb_records(path):
    """The file is a LevelDB log: a 7-byte header, then 32 KB blocks of fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, fragments = path.read_bytes(), 7, []
    while position + 7 <= len(data):
        if 0 < (padding := -position % 32768) < 7:
            position += padding
            continue
        length, kind = struct.unpack_from("<HB", data, position + 4)
        fragments.append(data[position + 7 : position + 7 + length])
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(b"".join(fragments))
            fragments = []


def _wandb(stored, folder, run_id, uri):
    def values(items):
        return {each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items}

    for root in sorted(Path("wandb").glob(f"offline-run-*-{run_id}*")):
        for record in _wandb_records(root / f"run-{run_id}.wandb"):
            row = values(record.history.item)
            for name, value in row.items():
                if isinstance(value, int | float) and "global_step" in row:
                    stored.scalars[name].append((row["global_step"], value))
            stored.config.update(values(record.config.update))
            stored.artifacts += [record.artifact.name] if record.HasField("artifact") else []
        stored.images += [path.read_bytes() for path in root.glob("files/media/images/**/*.png")]
        stored.audio += [path.read_bytes() for path in root.glob("files/media/audio/**/*.wav")]
        stored.texts += [path.read_text() for path in root.glob("files/media/html/**/*.html")]


def _aim(stored, folder, run_id, uri):
    import aim
    from aim.sdk.index_manager import RepoIndexManager
    from aim.storage.context import Context

    RepoIndexManager.get_index_manager(aim.Repo(uri)).index(run_id)
    run = aim.Run(run_id, repo=aim.Repo(uri), read_only=True)  # a new Repo, as a cached one has a stale index
    for metric in run.metrics():
        stored.scalars[metric.name] = [(step, value[0]) for step, value in metric.data.items()]

    def items(kind, getter):
        sequences = run.collect_sequence_info((kind,))[kind]
        return [item for each in sequences for item in getter(each["name"], Context({})).values.values_list()]

    stored.images = [image.storage["data"].load() for image in items("images", run.get_image_sequence)]
    stored.audio = [clip.get().read() for clip in items("audios", run.get_audio_sequence)]
    stored.texts = [text.data for text in items("texts", run.get_text_sequence)]
    stored.config = run["hparams"]
    stored.artifacts = list(run.artifacts)


def _trackio(stored, folder, run_id, uri):
    from trackio.sqlite_storage import SQLiteStorage
    from trackio.utils import MEDIA_DIR

    for row in SQLiteStorage.get_logs("trainer", run_id):
        for name, value in row.items():
            if isinstance(value, float):
                stored.scalars[name].append((row["step"], value))
            elif isinstance(value, dict) and "file_path" in value:
                kind = stored.images if value["_type"] == "trackio.image" else stored.audio
                kind.append((MEDIA_DIR / value["file_path"]).read_bytes())
            elif isinstance(value, dict):
                stored.texts.append(value["_value"])
    stored.config = SQLiteStorage.get_run_config("trainer", run_id)
    stored.artifacts = [each["name"] for each in SQLiteStorage.get_run_artifacts("trainer", run_id, None)["output"]]
