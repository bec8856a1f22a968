"""Runs a stage's work in one process, or in several that torchrun starts."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stages.core import errors, paths
from stages.core.errors import UserError
from stages.core.model import devices
from stages.core.model.ranks import ALONE, Ranks
from stages.core.pipeline import checks, failures, gpus
from stages.core.pipeline.sections import Processes, Runtime

Work = Callable[[devices.Placement, Ranks], None]
_PATIENCE = timedelta(minutes=30)  # for a rank that is still loading or writing
_SHUTDOWN_SECONDS = 600  # after a signal, for the step under way and its checkpoint


def run(stage: str, work: Work, wanted: Processes, sharded: bool, runtime: Runtime) -> None:
    """Does `work` here, or starts ranks. Each runs the stage's file, and so comes here again."""
    where = devices.placement(runtime)
    if dist.is_torchelastic_launched():
        _join(work, where, sharded)
    elif (count := checks.process_count(wanted, runtime, torch.cuda.device_count())) == 1:
        work(gpus.placement(runtime), ALONE)
    elif where.device.type == "cuda":
        _torchrun(stage, count, {"CUDA_VISIBLE_DEVICES": gpus.visible(gpus.claim(count))})
    else:
        _torchrun(stage, count, {})


def _join(work: Work, where: devices.Placement, sharded: bool) -> None:
    if cuda := where.device.type == "cuda":
        local = int(os.environ["LOCAL_RANK"])
        if local >= torch.cuda.device_count():
            raise UserError(
                f"torchrun started more processes than this machine's {torch.cuda.device_count()} "
                "GPUs. Give it --nproc-per-node gpu."
            )
        torch.cuda.set_device(local)
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=_PATIENCE)
    count = dist.get_world_size()
    ranks = Ranks(dist.get_rank(), count, sharded and count > 1)
    with ExitStack() as stack:
        if not ranks.leads:
            stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        work(where, ranks)
    ranks.barrier()  # No rank reports success before the leader has written the result.
    dist.destroy_process_group()


def _torchrun(stage: str, count: int, given: dict[str, str]) -> None:
    """On this machine alone. It stops all ranks as soon as one fails."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    search_path = os.pathsep.join(filter(None, [str(paths.ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        environment = defaults | os.environ | {errors.FAULTS: folder, "PYTHONPATH": search_path}
        environment |= given
        options = ["--standalone", "--local-addr=127.0.0.1", "--nnodes=1", "--max-restarts=0"]
        options.append(f"--shutdown-timeout={_SHUTDOWN_SECONDS}")
        options += [f"--nproc-per-node={count}", f"--log-dir={folder}", "-m"]
        options += f"stages.{stage}".split("@")
        before = dict(os.environ)
        os.environ.update(environment)  # The ranks inherit it.
        try:
            torchrun.run(torchrun.parse_args(options))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            sys.exit(failures.first_fault(Path(folder)) or _death(error.failures))
        finally:
            os.environ.clear()
            os.environ.update(before)


def _death(failures: dict[int, Any]) -> str:
    """Of a rank that left no message. torchrun ends the others with SIGTERM."""
    codes = {rank: failure.exitcode for rank, failure in failures.items()}
    rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGTERM, codes[rank]))
    code = codes[rank]
    fate = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    hint = " The kernel does that when memory runs out." if code == -signal.SIGKILL else ""
    return f"error: rank {rank} {fate}, so all have stopped.{hint} Run the same command to go on."
