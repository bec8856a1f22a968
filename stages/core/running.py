"""Runs a stage, and fails it if what it was given changed meanwhile.

DVC records a stage's parameters and code when the stage ends. After an edit it would file the old
result under the new values, and restore it from the run cache ever after.
"""

import hashlib
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from stages.core import digests, errors, interrupts, paths, pins, yamlfiles
from stages.core.errors import UserError

_ROOT = Path(__file__).resolve().parents[2]
_WHOLE_FILE = {"params.yaml": None}
_OF_RANKS = ("finetune.processes", "finetune.sharding")


@dataclass(frozen=True)
class Inputs:
    """What dvc.yaml declares for a stage, as it was at one moment."""

    stage: str
    values: dict[str, Any]  # of each parameter, and the digest of each file of code
    artifacts: list[Path]

    def require_unchanged(self) -> None:
        now = inputs(self.stage).values
        if edited := sorted(k for k in self.values | now if self.values.get(k) != now.get(k)):
            raise UserError(
                f"{', '.join(edited)} changed while {self.stage} ran, so its result is not "
                "recorded. Run `dvc repro` again, with the new values or the old."
            )
        self.require_pinned_content()

    def require_pinned_content(self) -> None:
        files = [path for path in self.artifacts if path.parent.name == "pins"]
        for pin in (pin for file in files for pin in pins.read_all(file)):
            if pin.kind == "local" and digests.of(paths.locate(pin.name)) != pin.version:
                raise UserError(f"{pin.name} changed after it was pinned. Run `dvc repro` again.")

    def fingerprint(self, *more: str) -> str:
        """Equal only for equal parameters, code and artifacts, on any number of ranks."""
        values = {key: value for key, value in self.values.items() if key not in _OF_RANKS}
        content = [values, [digests.of(path) for path in self.artifacts], more]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def inputs(stage: str) -> Inputs:
    """`stage` is its module's name within `stages`."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    recipe, _, name = stage.rpartition(".")
    # The repository has each further recipe in a folder. `quantmill init` writes one at the top.
    file = next(f for f in (_ROOT / recipe / "dvc.yaml", _ROOT / "dvc.yaml") if f.exists())
    declared = yaml.load(file.read_bytes(), loader)["stages"][name]
    code = [name for name in declared["deps"] if name.startswith("stages/")]
    values: dict[str, Any] = {name: digests.of(_ROOT / name) for name in code}
    written = yamlfiles.load(paths.parameters()) if "params" in declared else None
    keys = declared.get("params", [])
    if _WHOLE_FILE in keys:
        keys = list(map(str, written)) if isinstance(written, dict) else []
    for key in keys:
        value = reduce(_inside, key.split("."), written)
        values |= (
            {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        )
    return Inputs(stage, values, [Path(name) for name in declared["deps"] if name not in code])


def _inside(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, dict) else None


def run(main: Callable[[], None], to_save_memory: str = "Choose a smaller model.") -> None:
    """`main` is that of a stage file."""

    file = Path(inspect.getfile(main)).resolve()

    def guarded() -> None:
        interrupts.stop_with_dvc()
        with interrupts.watched():
            given = inputs(".".join(file.relative_to(_ROOT / "stages").with_suffix("").parts))
            given.require_pinned_content()
            main()
            given.require_unchanged()

    errors.run(guarded, to_save_memory)
