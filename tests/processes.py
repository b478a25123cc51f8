"""Running functions in other processes, alone or as ranks, without importing everything again each time."""

import multiprocessing
import os
import pickle
import socket
import tempfile
from pathlib import Path

import torch

from fastbunch.cli import PIPELINES

CONTEXT = multiprocessing.get_context("forkserver")
_PATHS = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ["PYTHONPATH"] = os.pathsep.join(_PATHS)  # The server does not look in `sys.path` for what it preloads
CONTEXT.set_forkserver_preload([*(f"fastbunch.{name}.commands" for name in PIPELINES), "warm"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run(function, arguments, environment, result):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        value = function(*arguments)
    except Exception as error:
        Path(result).write_bytes(pickle.dumps(f"{type(error).__name__}: {error}"))
        raise
    Path(result).write_bytes(pickle.dumps(value))


def in_processes(function, *arguments, ranks=1):
    """Calls `function` on each rank. Returns the exit codes, and what each returned or the error that it raised."""
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        results, processes = [Path(folder, str(rank)) for rank in range(ranks)], []
        for rank, result in enumerate(results):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
            processes.append(CONTEXT.Process(target=_run, args=(function, arguments, shared | place, result)))
            processes[-1].start()
        try:
            for process in processes:
                process.join(240)
                assert not process.is_alive(), "a process hangs"
        finally:
            for process in processes:
                process.kill()
        values = [pickle.loads(result.read_bytes()) if result.exists() else None for result in results]
    return [process.exitcode for process in processes], values
