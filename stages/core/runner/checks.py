"""Refuses a run early if an optional package or the disk space for it is missing."""

import importlib.util
import json
import shutil
from pathlib import Path

from stages.core.base.errors import UserError


def require_extra(module: str, key: str) -> None:
    """Refuses to go on without `module`. `key` is the parameter that asks for it."""
    if importlib.util.find_spec(module) is None:
        package = module.replace("_", "-")
        raise UserError(
            f"{key} is set, but {package} is not installed. Run "
            f"`pip install -c requirements.txt {package}`, or leave {key} empty."
        )


def require_room_for_teacher(checkpoint: Path, positions: int) -> None:
    """Refuses to go on if the hidden states of so many positions would not fit on the disk."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    config = config.get("text_config") or config
    width = next((config[key] for key in ("hidden_size", "n_embd", "d_model") if key in config), 0)
    needed = 2 * width * (positions + config.get("vocab_size", 0))  # in fp16, with the head
    free = shutil.disk_usage("out" if Path("out").exists() else ".").free
    if needed > free:
        raise UserError(
            f"the teacher's hidden states need {_size(needed)} in out/, and the disk has "
            f"{_size(free)} free. Free some space, as `dvc gc --workspace` does, "
            "or lower data.samples or data.seqlen."
        )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
