"""What this launch is: its settings, its processes, and the run that it continues, if any."""

import contextlib
import json
import logging
import os
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from trainer.checkpoints import branch, provenance, run_folder
from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import CONFIG_FILE, LAUNCH_FILE, RunFolder
from trainer.config import TrainerArgs, TrainerConfig
from trainer.core import storage
from trainer.core.events import record_start, start_before
from trainer.core.notices import Notices
from trainer.core.probe_request import ProbeRequest
from trainer.errors import SettingError
from trainer.logging.messages import Messages
from trainer.parallel import environment
from trainer.parallel.processes import Processes
from trainer.run import earlier_defaults, unused_flags
from trainer.run.start import BRANCH_KEYS, OF_THIS_LAUNCH, Start, StartSearch, trial_settings
from trainer.scoring.target import Target
from trainer.settings import flags
from trainer.settings.names import unknown_setting
from trainer.settings.privacy import without_secrets
from trainer.settings.values import as_data, assign, check_values, differences, merge

log = logging.getLogger("trainer")


@dataclass(frozen=True)
class ForeignRuns:
    """How to read the run folders of another trainer."""

    stamp: run_folder.Stamp
    extra_settings: tuple[str, ...]  # in its `config.json`, and no settings
    # It is given a file's content and path, the number of optimizers, and the target.
    upgrade: Callable[[dict[str, Any], str, int, Target], dict[str, Any]]
    best_in: Callable[[dict[str, Any]], float | None]


class Launch:
    """Owns the settled settings, the processes and the run folder. It makes no folder until asked to."""

    def __init__(
        self,
        args: TrainerArgs | None,
        config: TrainerConfig | storage.Location | Mapping[str, Any] | None,
        read_command_line: bool,
        gpu: int | None,
        accelerator: Any,
        foreign: ForeignRuns,
        may_take_mps: bool,
    ) -> None:
        self.foreign = foreign
        self._notices = Notices()
        self.args: TrainerArgs = TrainerArgs() if args is None else args
        self._has_config = config is not None
        if isinstance(config, str | os.PathLike | Mapping) and not isinstance(config, TrainerArgs | TrainerConfig):
            config = TrainerConfig.load(config)
        self.config: TrainerConfig = TrainerConfig() if config is None else cast(TrainerConfig, config)
        self._check()
        self._from_script: dict[str, Any] = {
            "config": as_data(self.config),
            "grad_accum_steps": self.args.grad_accum_steps,
        }
        self._argv = argv = sys.argv[1:] if read_command_line else []
        if "--help" in argv:
            print(flags.help_text(self.args, self.config))
            raise SystemExit(0)
        self._args_flags, self._config_flags = flags.read_flags(argv, self.args, self.config)
        flags.apply_flags(self.args, self._args_flags)
        flags.apply_flags(self.config, self._config_flags)
        self._check()
        self._flags = self._flag_values(as_data(self.config))
        self.probe = ProbeRequest.from_environment()
        self.dry_run = self.args.dry_run if self.probe is None else None
        self._accelerator = accelerator
        gpu = gpu if self.args.gpu is None else self.args.gpu
        self.device = environment.choose_device(self.config, gpu, accelerator, may_take_mps)
        self.processes = Processes.join(self.device, self.config.distributed_backend, self.config.stall_minutes)
        self.messages = Messages(self.processes.is_main)
        self._has_log = False
        self.folder: RunFolder | None = None
        self.continues_in_place = False  # in the folder of an earlier launch
        self._original: str | None = None  # the run folder from which it branches
        self._origin: dict[str, Any] = {"started": time.time(), **dict.fromkeys(BRANCH_KEYS)}  # of the run
        self._maths: int | None = earlier_defaults.MATHS_VERSION
        self._repeated_flags: set[str] = set()  # which the run's last launch had too
        self._set_in_run: set[str] = set()  # the settings that a hook or the script has changed on a live trainer
        self._had_epochs: bool | None = None  # `has_epochs`, at the last launch of the same script
        self.replaced_rate: float | None = None  # the script's own, where `--config.lr` has taken its place
        self.log_files: list[str] = []
        self.checkpoint_path: str | None = None
        self._saved: dict[str, Any] | None = None
        self._settled_config: dict[str, Any] | None = None  # of a continued run, before any of its code has run
        self._written_config: dict[str, Any] | None = None
        self._model_settings: dict[str, Any] = {}

    def _check(self) -> None:
        check_values(self.args, TrainerArgs)
        check_values(self.config, TrainerConfig)

    @property
    def is_throwaway(self) -> bool:
        """In a check, a replay or a dry run, nothing of the user's is written to."""
        return self.probe is not None or self.dry_run is not None

    @property
    def is_branching(self) -> bool:
        return self._original is not None

    @property
    def has_old_maths(self) -> bool:
        """Whether the run was begun by an earlier release or another trainer, which decided some things otherwise."""
        return self._maths is None

    @property
    def has_epochs(self) -> bool:
        """Whether anyone has set `epochs`. The default is told from an equal number by being the very same object."""
        if self._had_epochs is not None and self.config.epochs == TrainerConfig.epochs:
            return self._had_epochs
        return self.config.epochs is not TrainerConfig.epochs

    @property
    def stated_epochs(self) -> set[int]:
        """The script's, and those of a flag. Another limit or the flag may cut a run short of the script's."""
        stated = (self.scripts_config["epochs"], self.config.epochs)
        return {each for each in stated if each is not TrainerConfig.epochs}

    def accelerator(self) -> Any:
        """The one that was given, or else one that is made on first use."""
        if self._accelerator is None:
            self._accelerator = environment.make_accelerator(self.device)
        return self._accelerator

    @contextlib.contextmanager
    def starting(self, output_path: storage.Location | None, log_files: list[str]) -> Iterator[None]:
        """Around the building of a trainer. If that fails, the run is left free for another."""
        with self.messages.attached():
            try:
                self._find_run(output_path, log_files)
                yield
            except BaseException:
                self.release_folder()
                raise

    def release_folder(self) -> None:
        if self.folder is not None and self.folder.lock is not None:
            self.folder.lock.release()

    def read_checkpoint(self, path: str, mesh: Any, optimizers: int, target: Target) -> dict[str, Any]:
        """The checkpoint to continue from, in our format. The copy that the search has read is let go."""
        saved, self._saved = self._saved, None
        if saved is None or saved.get("shards") or self.processes.is_distributed:
            saved = checkpoint_format.read(path, mesh=mesh)
        return saved if "state" in saved else self.foreign.upgrade(saved, path, optimizers, target)

    def _find_run(self, output_path: storage.Location | None, log_files: list[str]) -> None:
        """Open the run to continue, and settle the settings."""
        from_flag = "output_path" in self._config_flags
        self._output_path = self.config.output_path if output_path is None or from_flag else output_path
        self._given_output_path = self._output_path
        has_output_path = from_flag or output_path is not None or self._output_path != TrainerConfig.output_path
        if self.probe is not None:
            self._output_path = self.probe.folder
        elif self.dry_run and self.processes.is_main:
            self._output_path = tempfile.mkdtemp(prefix="trainer-dry-run-")
            weakref.finalize(self, run_folder.remove_own, self._output_path, os.getpid())
        self.log_files = log_files
        search = StartSearch(self.args, self.config, self._output_path, has_output_path, self.foreign.stamp)
        start = self.processes.on_main(lambda: self._search(search))
        self.checkpoint_path, self._original = start.checkpoint, start.original
        if start.folder is not None and self.folder is None:
            self.folder = RunFolder(start.folder, is_main=False)
        self.continues_in_place = start.folder is not None and not self.is_branching
        if start.checkpoint is not None and self.continues_in_place:
            self._origin = {key: (start.last_launch or {}).get(key) for key in self._origin}
        elif start.checkpoint is not None and (self.args.branch or self.is_branching) and not self.is_throwaway:
            self._origin |= search.branch_marks()
        if start.checkpoint is not None:
            self._merge(start.stored_config, start.last_launch, start.checkpoints_config)
        if self.probe is not None and self.probe.run:
            self._adopt(self.probe)
        environment.adopt_launcher_settings(self.args, self.config, self._accelerator)
        self._check()
        if self.config.mixed_precision is None:  # models hand it to `torch.autocast`, which takes only a bool
            self.config.mixed_precision = self.config.precision == "bf16"
        self._settled_config = as_data(self.config)

    def _search(self, search: StartSearch) -> Start:
        if self.probe is not None:
            start, is_branching = self.probe.start, bool(self.probe.run)
        elif self.dry_run:
            start, is_branching = self.args.continue_path and storage.normalise(self.args.continue_path), True
        else:
            start, is_branching = search.choose()
        try:
            return search.open(start, is_branching, self.log_files, mapped=self.processes.is_distributed)
        finally:
            self.folder, self._saved = search.folder, search.saved

    def branch_off(self, checkpoint: str, saved: Mapping[str, Any], logs: list[str]) -> str:
        """Fill the new folder, in which the run then goes on as in its own. Returns the checkpoint's path there."""
        self.continues_in_place = True
        original, name, folder = str(self._original), storage.split(checkpoint)[1], self.open_folder()
        path = self.processes.on_main(lambda: branch.copy_run(original, name, saved, folder, logs, self.record()))
        self.open_log()
        return path

    def check_folder(self) -> None:
        """Before a save. The run goes on under the old path, with what a later launch needs."""
        folder = self.open_folder()
        if folder.lock is not None and not (folder.is_remote or os.path.isdir(folder.path)):
            self._notices.warn(
                "The run folder %s is gone: it was moved or removed. It is made anew for the coming checkpoints, and "
                "lacks the earlier files and records.",
                folder.path,
            )
            os.makedirs(folder.path, exist_ok=True)
            self._written_config = None
            folder.lock.release()
            folder.lock.acquire()

    def _merge(self, stored: dict[str, Any], earlier: dict[str, Any] | None, at_checkpoint: dict[str, Any]) -> None:
        """A flag wins, then what the script has changed since its last launch, then the run's `config.json`."""
        script: Any = self._from_script["config"]
        last_script = earlier["script"]["config"] if earlier else script
        if earlier and "maths" not in earlier:
            last_script = earlier_defaults.in_todays_terms(last_script, script)
        self._maths = (earlier or {}).get("maths")
        if self.has_old_maths:
            stored = earlier_defaults.OLD_DEFAULTS | stored
        elif script["mixed_precision"] is None and stored.get("mixed_precision") == (stored.get("precision") == "bf16"):
            stored = stored | {"mixed_precision": None}  # it has followed `precision`, and goes on doing so
        for name in stored.keys() - script.keys() - {*self.foreign.extra_settings, *last_script}:
            if earlier:
                raise SettingError(f"{CONFIG_FILE}: {unknown_setting(name, script)}")
            log.warning("The run's %s has the setting %r, which this config lacks.", CONFIG_FILE, name)
        self._repeated_flags = self._flags_as_before(stored, earlier or {})
        own_step = self._of_own_step(stored, earlier or {}, at_checkpoint)
        wanted = merge(last_script if self._has_config else script, script, stored | own_step)
        for name, value in wanted.items():
            if name in script and name not in OF_THIS_LAUNCH and differences({name: script[name]}, {name: value}):
                assign(self.config, name, value, strict=name in TrainerConfig.__dataclass_fields__)
        overtaken = {name for name in self._repeated_flags if _field_of(name) in own_step}
        flags.apply_flags(self.config, {k: v for k, v in self._config_flags.items() if k not in overtaken})
        self._set_in_run = {name for name, value in own_step.items() if as_data(self.config).get(name) == value}
        for name, (own, used) in differences(script, as_data(self.config)).items():
            if name not in self._config_flags and self._has_config:
                own, used = without_secrets([own, used], name)
                log.info("The run's %s sets %s to %.80r, in place of the script's %.80r.", CONFIG_FILE, name, used, own)
        if "epochs" not in self._config_flags and (last_script["epochs"] == script["epochs"] or not self._has_config):
            self._had_epochs = (earlier or {}).get("has_epochs", True)
        if earlier:
            self.replaced_rate = earlier.get("replaced_rate")
            unchanged = earlier["script"]["grad_accum_steps"] == self._from_script["grad_accum_steps"]
            if unchanged and "grad_accum_steps" not in self._args_flags:
                self.args.grad_accum_steps = earlier["grad_accum_steps"]
            if not self._has_config:
                self._from_script["config"] = last_script

    def _flag_values(self, settings: Mapping[str, Any]) -> dict[str, int]:
        """A checksum of what each flag has set. Fields of the user's are left out, since one may be a secret."""
        ours = [name for name in self._config_flags if _field_of(name) in TrainerConfig.__dataclass_fields__]
        texts = {name: json.dumps(settings.get(_field_of(name)), sort_keys=True) for name in ours}
        return {name: zlib.crc32(text.encode()) for name, text in texts.items()}

    def _flags_as_before(self, stored: dict[str, Any], earlier: dict[str, Any]) -> set[str]:
        before = earlier["flags"] if "flags" in earlier else self._flag_values(stored)
        return {name for name, value in self._flags.items() if before.get(name) == value}

    def _of_own_step(
        self, stored: dict[str, Any], earlier: dict[str, Any], at_checkpoint: dict[str, Any]
    ) -> dict[str, Any]:
        """`config.json` may have what a hook set after the checkpoint. What the user has edited there since stays."""
        unedited = (name for name, value in earlier.get("set_in_run", {}).items() if stored.get(name) == value)
        return {name: at_checkpoint[name] for name in unedited if name in at_checkpoint}

    def _adopt(self, request: ProbeRequest) -> None:
        """For a replay: the settings that its step was trained with, whatever the script now says. A flag wins."""

        def recorded() -> tuple[dict[str, Any], int | None]:
            start, saved = start_before(request.run, request.step), self._saved or {}
            if "launch" in saved and start.get("step", -1) < saved["step"]:  # a hook may have changed one since
                return saved["config"] | saved["launch"].get("model_settings", {}), saved["launch"]["grad_accum_steps"]
            if start:
                return start["config"], start["grad_accum_steps"]
            launch = run_folder.recorded_in(request.run, LAUNCH_FILE)
            return run_folder.recorded_in(request.run, CONFIG_FILE), launch.get("grad_accum_steps")

        config, accumulation = self.processes.on_main(recorded)
        own = as_data(self.config)
        for name, value in config.items():
            if name in own and name not in OF_THIS_LAUNCH and differences({name: own[name]}, {name: value}):
                assign(self.config, name, value, strict=False)
        self.args.grad_accum_steps = accumulation or self.args.grad_accum_steps
        flags.apply_flags(self.config, self._config_flags)
        flags.apply_flags(self.args, self._args_flags)

    def record_start(self, step: int, weights: int | None) -> None:
        """`weights` is the checksum of those that a new run starts from."""
        if self.processes.is_main:
            start = {"step": step, "config": as_data(self.config) | self._model_settings}
            start |= {"grad_accum_steps": self.args.grad_accum_steps, "processes": self.processes.world_size}
            record_start(self.open_folder().local, start | ({} if weights is None else {"weights": weights}))

    def has_flag(self, name: str) -> bool:
        """A flag that an old run has had all along keeps the effect that it had, which may be none."""
        return name in self._config_flags and not (self.has_old_maths and name in self._repeated_flags)

    def has_new_flag(self, name: str) -> bool:
        """The same command again changes nothing."""
        return name in self._config_flags and name not in self._repeated_flags

    @property
    def scripts_config(self) -> Mapping[str, Any]:
        """The settings as the script gave them, before any flag or stored value."""
        settings: Mapping[str, Any] = self._from_script["config"]
        return settings

    def check_flags(self, job: unused_flags.Job) -> None:
        changed = differences(self.scripts_config, as_data(self.config))
        typed = {name: value for name, value in self._config_flags.items() if self.has_flag(name)}
        unused_flags.check_config_flags(typed, changed, self.config, job)
        own = {"output_path": [os.fspath(self._given_output_path)], "device": [str(self.device), self.device.type]}
        in_force = {**own, **job.values_in_force()}
        unused_flags.check_unused(self._argv, self.args, self.config, in_force, refuses=not self.has_old_maths)

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"script": self._from_script, "grad_accum_steps": self.args.grad_accum_steps}
        record |= {"maths": self._maths, "has_epochs": self.has_epochs, "replaced_rate": self.replaced_rate}
        written = self._written_config or as_data(self.config)
        record |= {"flags": self._flags, "set_in_run": {name: written[name] for name in sorted(self._set_in_run)}}
        return {**record, **self._origin, **trial_settings(self.args), "model_settings": self._model_settings}

    def changes_since(self, saved: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The settings that differ from a checkpoint's, each with its value there and here."""
        before, now = dict(saved.get("config") or {}), as_data(self.config)
        before |= saved.get("launch", {}).get("model_settings", {})
        before["grad_accum_steps"] = saved.get("launch", self.record())["grad_accum_steps"]
        now["grad_accum_steps"] = self.args.grad_accum_steps
        shared = before.keys() & now.keys()
        return {name: pair for name, pair in differences(before, now).items() if _field_of(name) in shared}

    def open_folder(self) -> RunFolder:
        if self.folder is None:

            def create() -> str:
                self.folder = RunFolder(run_folder.create(self._output_path, self.config.run_name), is_main=True)
                self.folder.take_over([])
                return self.folder.path

            path = self.processes.on_main(create)
            self.folder = self.folder or RunFolder(path, is_main=False)
        return self.folder

    def open_log(self) -> None:
        """A run that is only opened, or refused, is left as it is."""
        if not self._has_log:
            self._has_log = True
            self.messages.write_to(self.open_folder().local)

    def write_settings(self) -> None:
        """Once it is certain that this launch adds to the run, and again if the config has changed since.

        Otherwise a user's edits to `config.json` stay.
        """
        config = as_data(self.config) | self._model_settings
        changed = differences(self._written_config or self._settled_config or config, config)
        if not self.processes.is_main or (self._written_config is not None and not changed):
            return
        self._set_in_run |= set(map(_field_of, changed)) & TrainerConfig.__dataclass_fields__.keys()
        folder, script = self.open_folder(), provenance.script_path()
        before, self._written_config = self._written_config, config
        # Either order can be cut by a kill. A script's change must not count as made before `config.json` has it, and
        # a hook's must not be there before it is known as the hook's.
        files = [(CONFIG_FILE, config), (LAUNCH_FILE, self.record())]
        try:
            for name, data in files if before is None else reversed(files):
                folder.write_json(name, data)
        except BaseException:
            self._written_config = before
            raise
        if script and script.endswith(".py") and not storage.is_file(folder.file(os.path.basename(script))):
            storage.copy(script, folder.file(os.path.basename(script)))

    def hold_model_settings(self) -> None:
        """Keep a subclass's fields in `config.json` as they are now: the model is rebuilt from that file.

        Tacotron's `r` sizes a layer, and its hook lowers `r` later. A checkpoint has the current values.
        """
        ours = TrainerConfig.__dataclass_fields__
        self._model_settings = {name: value for name, value in as_data(self.config).items() if name not in ours}


def _field_of(name: str) -> str:
    return name.partition(".")[0].replace("-", "_")
