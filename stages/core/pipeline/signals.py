"""Ctrl-C and SIGTERM: both stop a stage, and neither can be lost."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stages.core import errors

_PR_SET_PDEATHSIG = 1  # from prctl.h


@contextmanager
def handled(*, patient: bool = False) -> Iterator[Callable[[], bool]]:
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
