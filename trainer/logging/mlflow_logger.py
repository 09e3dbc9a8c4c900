"""MLflow, on a tracking server or in a local database."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.logging import media
from trainer.logging.base_dash_logger import DEFAULT_PROJECT, VendorLogger, safe_name, split_tags

MOST_METRICS, MOST_PARAMS, LONGEST_VALUE = 1000, 100, 6000  # what the server takes in one request


def _key(name: str) -> str:
    """One name that MLflow rejects would lose the whole batch."""
    return safe_name(name, r"[^\w./ -]|^[/.]|/(?=/|\.\.?(/|$)|$)", longest=200)


def _tracking_uri(given: str | None) -> str | None:
    """A folder gets a database, since MLflow refuses its plain file store unless told otherwise."""
    local = given and given != "databricks" and (given.startswith("file:") or "://" not in given)
    if not given or not local or os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1"):
        return given
    path = Path(given.removeprefix("file://").removeprefix("file:")).expanduser().absolute()
    return f"sqlite:///{path if path.suffix == '.db' else path / 'mlflow.db'}"


class MLFlowLogger(VendorLogger):
    """Logs to MLflow. `run` is the `MlflowClient`; MLflow's global active run is not touched.

    Args:
        log_uri: The tracking store's address or folder.
        model_name: The experiment.
        tags: Joined by commas.
        run_name: The run's name in it.
    """

    package = "mlflow"

    def __init__(
        self,
        log_uri: str | os.PathLike[str] | None = None,
        model_name: str | None = None,
        tags: str | None = None,
        *,
        run_name: str | None = None,
    ) -> None:
        super().__init__()
        self.log_uri = _tracking_uri(os.fspath(log_uri) if log_uri else None)
        self.model_name = model_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        self.run_name = run_name or self.model_name  # MLflow would draw a name from the global `random`
        self.tags = split_tags(tags)
        self._last_steps: dict[str, int] = {}
        self._replayed: dict[str, set[tuple[int, float]]] = {}

    def _open(self) -> Any:
        from mlflow import MlflowClient, get_tracking_uri

        # By default a dead server blocks a call for minutes, with pauses drawn from the global `random`.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        uri = self.log_uri or get_tracking_uri()
        client = MlflowClient(uri)
        self._last_steps, self._replayed = {}, {}
        if earlier := self._earlier_run(client):
            client.update_run(self.run_id, status="RUNNING")
            self._last_steps = {metric.key: metric.step for metric in earlier.data.to_proto().metrics}
        else:
            tags = {_key(tag): "" for tag in self.tags}
            run = client.create_run(self._experiment(client, uri), tags=tags, run_name=self.run_name)
            self._remember(run.info.run_id)
        return client

    def _earlier_run(self, client: Any) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self.run_id and client.get_run(self.run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self, client: Any, uri: str) -> Any:
        if experiment := client.get_experiment_by_name(self.model_name):
            return experiment.experiment_id
        beside = None
        if uri.startswith("sqlite:///"):  # or the files would land under whatever the working directory is
            beside = Path(uri.removeprefix("sqlite:///")).absolute().with_name("mlartifacts").as_uri()
        return client.create_experiment(self.model_name, artifact_location=beside)

    def _close(self, run: Any) -> None:
        run.set_terminated(self.run_id)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """MLflow has one error class for a bad record and a dead server. Only the second is worth a retry."""
        from mlflow.exceptions import MlflowException

        try:
            yield self.run
        except MlflowException as error:
            if (status := error.get_http_status_code()) >= 500 or status == 429:
                raise ConnectionError(error.message) from error
            raise

    def _is_stored(self, client: Any, key: str, step: int, value: float) -> bool:
        """Points cannot be deleted, so a replayed one is left out if it is there already."""
        if step > self._last_steps.get(key, -1):
            return False
        if key not in self._replayed:
            history = client.get_metric_history(self.run_id, key)
            self._replayed[key] = {(each.step, each.value) for each in history if each.step >= self._start_step}
        return (step, value) in self._replayed[key]

    def _add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        with self._client() as client:
            metrics = [Metric(_key(name), value, now, step) for name, value in numbers.items()]
            metrics = [each for each in metrics if not self._is_stored(client, each.key, step, each.value)]
            for start in range(0, len(metrics), MOST_METRICS):
                client.log_batch(self.run_id, metrics=metrics[start : start + MOST_METRICS], synchronous=True)

    def _add_file(self, kind: str, title: str, step: int, suffix: str, data: bytes) -> None:
        with self._client() as client, media.as_file(f"{step:08d}{suffix}", data) as path:
            client.log_artifact(self.run_id, str(path), f"{kind}/{_key(title)}")

    def add_text(self, title: str, text: str, step: int) -> None:
        self._add_file("text", title, step, ".txt", text.encode(errors="replace"))

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        self._add_file("figures", title, step, ".png", media.draw(figure).png)

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        self._add_file("audio", title, step, ".wav", media.wav(audio, sample_rate))

    def add_config(self, config: Any) -> None:
        from mlflow.entities import Param

        data = media.config_data(config)
        values = {_key(name): str(value)[:LONGEST_VALUE] for name, value in media.flatten(data).items()}
        with self._client() as client:
            stored = client.get_run(self.run_id).data
            new = [Param(name, value) for name, value in values.items() if name not in stored.params]
            for start in range(0, len(new), MOST_PARAMS):
                client.log_batch(self.run_id, params=new[start : start + MOST_PARAMS], synchronous=True)
            for name, value in values.items():  # a parameter can never change, so a later value is a tag
                if stored.tags.get(f"changed.{name}", stored.params.get(name, value)) != value:
                    client.set_tag(self.run_id, f"changed.{name}", value)
            if description := data.get("run_description"):
                client.set_tag(self.run_id, "mlflow.note.content", description[:LONGEST_VALUE])
            client.log_dict(self.run_id, data, "config.json")

    def add_artifact(
        self, file_or_dir: str | os.PathLike[str], name: str, artifact_type: str, aliases: list[str] | None = None
    ) -> None:
        with media.on_disk(file_or_dir) as path, self._client() as client:
            upload = client.log_artifacts if path.is_dir() else client.log_artifact
            upload(self.run_id, str(path), f"{_key(artifact_type)}/{_key(name)}")
