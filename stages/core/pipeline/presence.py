"""Tells whether a file or folder is as it was recorded, has changed, or is only not here.

A clone lacks what git does not track, and that says nothing against a result. This needs no torch.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

from stages.core import paths
from stages.core.pipeline import digests, pins

State = Literal["same", "absent", "changed"]


def of_input(pin: pins.Pin) -> dict[str, Any]:
    """Returns what to record of a local model or data, for `input_state`."""
    return {"files": pins.listing(pin), "pointer": _pointer_digest(pin.name)}


def input_state(pin: pins.Pin, recorded: dict[str, Any]) -> State:
    """Returns the state of what lies at the pin's name."""
    path = paths.locate(pin.name)
    here = pins.listing(pin) if path.exists() else {}
    if (state := files_state(here, recorded["files"])) == "absent":
        tracked, lacking = _tracked(path), recorded["files"].keys() - here.keys()
        # Data that git does not carry, and that is here in part, has had the rest deleted.
        if lacking & tracked or (here.keys() - tracked and not pin.is_model):
            return "changed"
    # `dvc add` keeps the content's hash in git, which so shows an edit to data that is not here.
    is_repointed = _pointer_digest(pin.name) not in (None, recorded["pointer"])
    return "changed" if is_repointed and not _is_checked_out(pin.name) else state


def files_state(here: dict[str, str], recorded: dict[str, str]) -> State:
    """Compares two listings. Files are only absent if all the others are as they were."""
    if here == recorded:
        return "same"
    return "absent" if here.items() < recorded.items() else "changed"


def _tracked(path: Path) -> set[str]:
    """Returns its files that git tracks, or tracked when the verdict was last committed."""
    commits = _git("log", "-1", "-z", "--format=%H", "--", str(paths.VERDICT))
    names = _git("ls-files", "-z", "--", str(path))
    for commit in commits:
        names += _git("ls-tree", "-rz", "--name-only", commit, "--", str(path))
    return {Path(name).resolve().relative_to(path.resolve()).as_posix() for name in names}


def _git(*arguments: str) -> list[str]:
    """It gives nothing for a path outside the repository."""
    command = ["git", "--literal-pathspecs", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return [line for line in done.stdout.split("\0") if line]


def _pointer(name: str) -> Path | None:
    places = (Path(f"{place}.dvc") for place in (Path(name), *Path(name).parents) if place.name)
    return next(filter(Path.is_file, places), None)


def _pointer_digest(name: str) -> str | None:
    return digests.of(pointer) if (pointer := _pointer(name)) else None


def _is_checked_out(name: str) -> bool:
    command = [sys.executable, "-m", "dvc", "status", "--quiet", str(_pointer(name))]
    return not subprocess.run(command, capture_output=True, check=False).returncode
