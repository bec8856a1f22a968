"""Keeps each finished file, so that a longer list of types rounds only the new ones.

DVC deletes a stage's outputs before it runs, so the files wait outside them, as hard links.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from stages.core import paths
from stages.core.pipeline import resuming


@contextmanager
def opened(fingerprint: str) -> Iterator[Path]:
    """Yields the folder for these inputs. At the end it drops any other that is not in use."""
    parent = paths.workspace() / ".dvc/tmp/gguf"
    with resuming.file_lock(parent / f"{fingerprint}.lock", wait=True):
        yield resuming.reopened(parent / fingerprint)
        for other in [f for f in parent.iterdir() if f.is_dir() and f.name != fingerprint]:
            with suppress(Timeout), resuming.file_lock(parent / f"{other.name}.lock"):
                resuming.discard(other)
