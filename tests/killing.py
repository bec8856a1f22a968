"""Kills a stage with SIGKILL at chosen points, and starts it again after each."""

import importlib
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path


def kill(stage, *points, preload=()):
    """A point is `module:function:count`, in `stages.core`. The stage dies after so many calls.

    A stage for each format runs for the first, unless it names one, as `compress@gguf` does.
    One process imports the libraries, and forks the stage for each point.
    """
    root = str(Path(__file__).parents[1])
    command = [sys.executable, __file__, stage, " ".join(preload), *points]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": root}, check=True, timeout=300)


def _die_at(stage, point):
    def fatal(*args, **kwargs):
        result = real(*args, **kwargs)
        calls.append(name)
        if len(calls) == int(count):
            if (place, name) == ("train.snapshots", "write"):  # as if it were half written
                os.truncate(next(args[0].glob("*.safetensors")), 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    place, name, count = point.split(":")
    module, calls = importlib.import_module(f"stages.core.{place}"), []
    real = getattr(module, name)
    setattr(module, name, fatal)
    runpy.run_module(f"stages.{stage}", run_name="__main__")
    os._exit(0)


def _main(stage, preload, *points):
    from stages.core import params
    from stages.core.pipeline import keys

    stage, _, entry = stage.partition("@")
    sys.argv = [stage]
    if keys.is_for_each_format(stage):
        sys.argv.append(entry or params.load().export.formats[0])
    for name in (stage, *(f"core.{module}" for module in preload.split())):
        importlib.import_module(f"stages.{name}")
    importlib.import_module("stages.core.model.spilling").SAVE_SECONDS = 0
    for point in points:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == signal.SIGKILL, point
        else:
            _die_at(stage, point)


if __name__ == "__main__":
    _main(*sys.argv[1:])
