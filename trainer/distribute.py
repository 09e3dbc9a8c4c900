"""`python -m trainer.distribute --script train.py --gpus 0,1`: a thin front on torch's elastic launcher."""

import argparse
import os
import socket
import sys

import torch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m trainer.distribute",
        description="Run a training script on several processes. Other flags are passed on to the script.",
        allow_abbrev=False,
    )
    parser.add_argument("--script", required=True, help="The training script.")
    parser.add_argument("--gpus", help="GPU ids joined by commas, a process for each (default: all).")
    parser.add_argument("--nproc", type=int, help="Processes on this machine.")
    parser.add_argument("--nnodes", type=int, default=1, help="Machines in the job.")
    parser.add_argument("--node_rank", "--node-rank", type=int, default=0, help="This machine's number, from 0.")
    parser.add_argument("--master_addr", "--master-addr", default="127.0.0.1", help="The address of machine 0.")
    parser.add_argument("--master_port", "--master-port", type=int, help="A free port on machine 0.")
    parser.add_argument("--max_restarts", "--max-restarts", type=int, default=0, help="Restarts after a failure.")
    return parser


def get_gpus(args: argparse.Namespace) -> list[str]:
    """The ids in CUDA_VISIBLE_DEVICES if that is set, else those in `args.gpus`. For launchers written for Coqui."""
    ids = os.environ.get("CUDA_VISIBLE_DEVICES") or args.gpus
    return [each.strip() for each in ids.split(",")]


def _select_gpus(given: str) -> int:
    """Make only these GPUs visible, and return their number. The ids count among those visible now."""
    ids, present = [each.strip() for each in given.split(",")], torch.cuda.device_count()
    if not all(each.isdecimal() for each in ids) or len(set(ids)) < len(ids):
        raise ValueError(f"--gpus takes different ids joined by commas, such as 0,1, not {given!r}.")
    for each in ids:
        if int(each) >= present:
            raise ValueError(f"GPU {each} does not exist: there are {present}. Without GPUs, use --nproc.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[int(each)] if any(visible) else each for each in ids)
    return len(ids)


def _launcher_arguments(options: argparse.Namespace) -> list[str]:
    if not os.path.isfile(options.script):
        raise ValueError(f"The script {options.script} does not exist.")
    gpus = _select_gpus(options.gpus) if options.gpus else torch.cuda.device_count()
    count = gpus if options.nproc is None else options.nproc
    if count < 1:
        raise ValueError("Give the number of processes with --nproc, or GPU ids with --gpus.")
    if options.gpus and count != gpus:
        raise ValueError(f"--nproc {count} contradicts --gpus {options.gpus}. Give one of them.")
    if not 0 <= options.node_rank < options.nnodes:
        raise ValueError(f"--node_rank must be from 0 to {options.nnodes - 1}.")
    port = options.master_port or (29500 if options.nnodes > 1 else _free_port())
    return [
        *(f"--nproc_per_node={count}", f"--nnodes={options.nnodes}", f"--node_rank={options.node_rank}"),
        *(f"--master_addr={options.master_addr}", f"--master_port={port}", f"--max_restarts={options.max_restarts}"),
    ]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def main(argv: list[str] | None = None) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    parser = _parser()
    options, for_script = parser.parse_known_args(argv)
    try:
        arguments = _launcher_arguments(options)
    except ValueError as error:
        parser.error(str(error))
    offered = run.get_args_parser().format_help()  # these two came with later torch releases
    if "--signals-to-handle" in offered and os.name == "posix":
        arguments.append("--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
    if "--shutdown-timeout" in offered and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" not in os.environ:
        arguments.append("--shutdown-timeout=300")  # time to finish the update and save
    elif "--shutdown-timeout" not in offered:
        print(f"The launcher of torch {torch.__version__} gives a job 30 s to save after a signal.", file=sys.stderr)
    parsed = run.parse_args([*arguments, options.script])
    parsed.training_script_args = for_script  # not parsed: the launcher would take a flag like --r for its own
    try:
        run.run(parsed)
    except SignalException as stop:
        return 128 + int(stop.sigval)
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        if first.exitcode > 128:  # the job has saved and stopped, because one process got a signal
            return first.exitcode
        print(f"Process {rank} failed first, with status {first.exitcode}. Its error is above.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
