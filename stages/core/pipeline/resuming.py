"""Stops a stage on a signal, and keeps its unfinished work so that the same command can go on."""

import ctypes
import errno
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from stages.core import errors, paths

_PR_SET_PDEATHSIG = 1  # from prctl.h


class RunInputs(Protocol):
    """All that a running stage was given. The runner implements it."""

    @property
    def stage(self) -> str:
        """The stage's module name within `stages`."""

    def fingerprint(self, *more: str) -> str:
        """Returns a name that is equal only for runs that would give the same result.

        `more` changes only what follows a hyphen, so all of a run's folders start alike.
        """

    def require_unchanged(self) -> None:
        """Raises `UserError` if the inputs were edited since the stage began."""


def file_lock(file: Path, wait: bool = False) -> AbstractContextManager[object]:
    """Takes the lock and returns the context that releases it. If taken, it raises `Timeout`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        # A lock that is only a file would outlive a killed process.
        return FileLock(file, timeout=-1 if wait else 0, fallback_to_soft=False).acquire()
    except (OSError, NotImplementedError) as error:
        if not lacks_locks(error):
            raise
        print(
            f"warning: the file system of {file.parent} has no locks, "
            "so see to it yourself that no other run does the same work at the same time"
        )
        return nullcontext()


def lacks_locks(error: Exception) -> bool:
    """Whether `error` says that the file system cannot lock, as some shared mounts cannot."""
    codes = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP
    return isinstance(error, NotImplementedError) or getattr(error, "errno", None) in codes


@contextmanager
def lock(parent: Path, fingerprint: str) -> Iterator[None]:
    """Keeps other processes out of `parent / fingerprint`, and waits for one that is there."""
    file = parent / f"{fingerprint}.lock"
    try:
        held = file_lock(file)
    except Timeout:
        print("waiting for another process, which runs this stage on the same inputs", flush=True)
        held = file_lock(file, wait=True)
    with held:
        own = fingerprint.partition("-")[0]
        runs = {folder.name.partition("-")[0] for folder in parent.iterdir() if folder.is_dir()}
        if others := runs - {own}:
            print(
                f"{parent} holds {len(others)} other unfinished runs; delete those you gave up. "
                f"This run's folders start with {own}."
            )
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


@contextmanager
def working_folder(inputs: RunInputs) -> Iterator[Path]:
    """Yields this run's folder, with whatever it had finished before. Success deletes it."""
    name = inputs.fingerprint()
    folder = paths.checkpoints() / name
    with lock(folder.parent, name):
        yield reopened(folder)
        inputs.require_unchanged()  # If this fails, undoing the edit finds the finished work.
        discard(folder)


def reopened(folder: Path) -> Path:
    """Returns `folder`, made if need be, without a killed run's drafts: names with a first dot."""
    folder.mkdir(parents=True, exist_ok=True)
    for draft in list(folder.rglob(".*")):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)
    return folder


def discard(folder: Path) -> None:
    """Deletes the folder, if it is there, so that a kill cannot leave a part of it in place."""
    doomed = folder.with_name(f".{folder.name}.deleted")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


@contextmanager
def signals_handled(*, patient: bool = False) -> Iterator[Callable[[], bool]]:
    """Turns a signal into KeyboardInterrupt, again at the end if a library has swallowed it.

    If `patient`, a signal only makes the yielded function true, so that the caller can stop at a
    good point. Only a second SIGINT forces it then, since SIGTERM comes twice when a scheduler
    signals DVC and the stage together.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if not patient or received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    heeded = [
        number
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, note) for number in heeded}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt


def stop_with_dvc() -> None:
    """Has the kernel end this process when its parent, DVC or torchrun, is killed."""
    if sys.platform == "linux" and ("DVC_STAGE" in os.environ or errors.FAULTS in os.environ):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
