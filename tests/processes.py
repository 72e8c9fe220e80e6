"""Real ranks with torchrun's environment. They fork from a server that has done the slow imports."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["warm"])


def launch(function, *arguments, ranks=2, device="cpu"):
    """Returns the exit codes. With one rank, `function` runs as a plain program does."""
    port, context = free_port(), _CONTEXT if device == "cpu" else multiprocessing.get_context("spawn")
    task = (ranks, port, device, function, arguments)
    processes = [context.Process(target=_as_rank, args=(rank, *task)) for rank in range(ranks)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 200
    try:
        while (alive := [process.sentinel for process in processes if process.is_alive()]) and wait(
            alive, deadline - time.monotonic()
        ):
            if any(process.exitcode for process in processes):
                break
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def run_script(script, *arguments, cwd, ranks=1):
    """What a script or a module prints, without the seconds that a new interpreter takes to import everything."""
    (log := cwd / "printed.txt").write_text("")
    assert launch(_as_main, script, list(map(str, arguments)), log, ranks=ranks) == [0] * ranks
    return log.read_text()


def _as_main(script, arguments, log):
    os.chdir(log.parent)
    os.environ["XDG_CACHE_HOME"] = str(log.parent)
    os.environ |= {"PET_RUN_PATH": "1", "PET_START_METHOD": "fork"}  # torchrun's workers keep the imports too
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    sys.argv = [str(script), *arguments]
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), sys.stdout.fileno())
    if isinstance(script, str):
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(script), run_name="__main__")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_a_host_of_its_own(rank):
    """NCCL lets two ranks share a GPU only if it takes them for two hosts."""
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _as_rank(rank, ranks, port, device, function, arguments):
    import torch

    os.setsid()  # so that its workers end with it
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_forkserver_preload(["vlm_data.loader"])  # once for all of a rank's workers
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    if device == "cpu":
        place = {"LOCAL_RANK": rank, "GROUP_RANK": 0, "LOCAL_WORLD_SIZE": ranks}
    else:
        as_a_host_of_its_own(rank)
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.allow_tf32 = False
        place = {"LOCAL_RANK": 0, "GROUP_RANK": rank, "LOCAL_WORLD_SIZE": 1}
    if ranks > 1:
        place |= {"RANK": rank, "WORLD_SIZE": ranks}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": port}
        os.environ |= {name: str(value) for name, value in (place | meeting).items()}
    function(*arguments)
