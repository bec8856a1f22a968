"""Refuses a run early if an optional package or the disk space for it is missing."""

import importlib.util
import json
from pathlib import Path

from stages.core.errors import UserError
from stages.core.pipeline import disk


def require_extra(module: str, key: str) -> None:
    """Refuses to go on without `module`. `key` is the parameter that asks for it."""
    if importlib.util.find_spec(module) is None:
        package = module.replace("_", "-")
        install = f"pip install -c requirements.txt {package}"
        if module == "lm_eval":  # It asks for an older chardet than it needs.
            install = "pip install lm-eval && pip install --upgrade chardet"
        raise UserError(
            f"{key} needs {package}, which is not installed. Run `{install}`, or do without {key}."
        )


def require_room_for_teacher(checkpoint: Path, positions: int, written: int = 0) -> None:
    """Refuses to go on if so many hidden states, less the bytes `written`, would not fit."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    config = config.get("text_config") or config
    width = next((config[key] for key in ("hidden_size", "n_embd", "d_model") if key in config), 0)
    needed = 2 * width * (positions + config.get("vocab_size", 0))  # in fp16, with the head
    what, advice = "the teacher's hidden states", "lower data.samples or data.seqlen"
    disk.require_room(Path("out"), needed - written, what, advice)
