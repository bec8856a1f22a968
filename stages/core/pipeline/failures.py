"""Reports a command's failure: one message with the cause and the fix, and no secrets."""

import errno
import io
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from stages.core import errors
from stages.core.errors import FAULTS, UserError

# An access token of the hub, or the credentials in an address.
SECRET = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s@]+(?=@)")
# What torch, OpenVINO, NumPy and safetensors say, having no exception class for it.
_NO_MEMORY = re.compile(r"out of memory|(can't|cannot|failed to) allocate|bad_alloc", re.IGNORECASE)
_NO_SPACE = re.compile(
    r"no space left|quota exceeded|file too large|iostream error|\d+ requested and \d+ written",
    re.I,
)
_NO_SHARED_MEMORY = re.compile(r"/dev/shm|shared memory|\bshm", re.IGNORECASE)
# What gloo and NCCL say to a rank when another has gone.
_PEER_GONE = re.compile(r"gloo.*(by peer|broken pipe|timed out)|ncclRemoteError", re.I | re.S)


def run(main: Callable[[], None], to_save_memory: str = "Choose a smaller model.") -> None:
    """Runs a command's `main`. An unforeseen exception is a bug, and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        if FAULTS in os.environ:
            _leave(130)
        print("error: interrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        message = _without_secrets(_report(error, to_save_memory))
        if FAULTS not in os.environ:
            sys.exit(message)
        if not _PEER_GONE.search(str(error)):
            try:
                Path(os.environ[FAULTS], f"{time.time_ns()}.fault").write_text(message, "utf-8")
            except OSError:  # The disk may be what failed.
                print(message, file=sys.stderr)
        _leave(1)


def first_fault(folder: Path) -> str | None:
    """Returns the message of the rank that failed first, if one left any."""
    messages = (file.read_text("utf-8") for file in sorted(folder.glob("*.fault")))
    return next(filter(None, messages), None)


def _leave(code: int) -> NoReturn:
    """At once: a rank's orderly exit would wait for the others."""
    sys.stdout.flush()
    os._exit(code)


def _report(error: Exception, to_save_memory: str) -> str:
    if isinstance(error, UserError):
        return f"error: {error}"
    lacking = _NO_SPACE.search(str(error)) or "nccl" in str(error).lower()
    if lacking and _NO_SHARED_MEMORY.search(str(error)):
        return (
            f"error: there is too little shared memory ({errors.first_line(error)[:160]}). "
            "Start the container with `--shm-size=8g` or `--ipc=host`, or free /dev/shm."
        )
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return f"error: out of memory ({errors.first_line(error)[:160]}). {to_save_memory}"
    if _PEER_GONE.search(str(error)):
        return (
            "error: another rank has stopped, or the network has failed. "
            "Its machine's log has the cause. Start all of them again to go on."
        )
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if full or _NO_SPACE.search(str(error)):
        return (
            f"error: the disk is full ({errors.first_line(error)}). Free some space, as "
            "`dvc gc --workspace` does, and run the same command to go on."
        )
    return "".join(traceback.format_exception(error)).rstrip()


def _without_secrets(text: str) -> str:
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if len(token := os.environ.get(name, "").strip()) >= 8:
            text = text.replace(token, "***")
    return SECRET.sub("***", text)
