"""Runs a stage, and fails it if what it was given changed meanwhile.

DVC records a stage's dependencies when the stage ends. After an edit it would file the result
under inputs that did not make it, and restore it from the run cache ever after.
"""

import hashlib
import inspect
import json
import os
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stages
from stages.core import errors, params, paths
from stages.core.errors import UserError
from stages.core.formats import settings as formats
from stages.core.formats.format import Format
from stages.core.pipeline import artifacts, digests, failures, keys, pins, resuming, settings
from stages.core.pipeline.keys import Key
from stages.core.pipeline.sections import Section

_stage: ContextVar[str] = ContextVar("stage")  # with any entry, as in `compress@gguf`


@dataclass(frozen=True)
class Inputs:
    """A stage's key, and what dvc.yaml declares for it besides, as they were at one moment."""

    stage: str
    values: dict[str, Any]  # each entry of the key, and the digest of each template
    artifacts: list[Path]

    def require_unchanged(self) -> None:
        """Raises `UserError` if a parameter, the code or a pinned file was edited since."""
        self.require_pinned_content()
        try:
            now = _present(self.stage).values
        except UserError:  # Half an edit is no reason to lose this result. `resolve` will name it.
            return
        if edited := sorted(k for k in self.values | now if self.values.get(k) != now.get(k)):
            raise UserError(
                f"{', '.join(edited)} changed while {self.stage} ran, so its result is not "
                "recorded. Run `dvc repro` again, with the new values or the old."
            )

    def require_pinned_content(self) -> None:
        """Raises `UserError` if a local model or data file no longer has its pinned digest."""
        files = [path for path in self.artifacts if path.parent.name == "pins"]
        for pin in pins.local(map(pins.read_all, files)):
            # A stage that reads one that is not here says so itself.
            if paths.locate(pin.name).exists() and pins.digest(pin) != pin.version:
                raise UserError(f"{pin.name} changed after it was pinned. Run `dvc repro` again.")

    def fingerprint(self, *more: str) -> str:
        """Returns a digest of the key and the input artifacts' content, and one of any `more`."""
        made = [path for path in self.artifacts if path.exists()]  # Reading one names it if not.
        run = _digest([self.stage, self.values, [digests.of(path) for path in made]])
        return f"{run}-{_digest(more)}" if more else run


def inputs() -> Inputs:
    """Returns the present inputs of the running stage."""
    return _present(_stage.get())


def entry() -> Format:
    """Returns the entry of `export.formats` that the running stage was started for."""
    return formats.parse(_stage.get().partition("@")[2])


def run(main: Callable[[], None], to_save_memory: str = "Choose a smaller model.") -> None:
    """Runs a stage file's `main`. `to_save_memory` is the advice if memory runs out."""
    file = Path(inspect.getfile(main)).resolve()

    def guarded() -> None:
        resuming.stop_with_dvc()
        name = ".".join(file.relative_to(paths.ROOT / "stages").with_suffix("").parts)
        _stage.set(stage := f"{name}@{_argument(name)}" if keys.is_for_each_format(name) else name)
        with resuming.signals_handled():
            key = keys.of(stage, p := _parameters(stage))
            _renew(stage, key)
            given = _inputs(stage, key)
            given.require_pinned_content()
            with params.restricted(keys.declared_parameters(stage, p)):
                main()
            given.require_unchanged()
        if errors.FAULTS not in os.environ:  # The ranks leave it to the process that started them.
            seconds = time.monotonic() - stages.STARTED
            print(f"{stage} took {seconds:,.0f} s. {keys.declared(name)[name].get('desc', '')}")

    failures.run(guarded, to_save_memory)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _argument(name: str) -> str:
    if len(sys.argv) != 2:
        raise UserError(f"{name} runs for one format, as in `python -m stages.{name} openvino`.")
    try:
        return formats.parse(sys.argv[1]).name
    except ValueError as error:
        raise UserError(f"{error}.") from error


def _present(stage: str) -> Inputs:
    return _inputs(stage, keys.of(stage, _parameters(stage)))


def _inputs(stage: str, key: Key) -> Inputs:
    deps = keys.dependencies(stage)
    templates = [path for path in deps if path.parts[0] == "stages"]
    values = {name: value for part in key.values() for name, value in part.items()}
    values |= {path.as_posix(): digests.of(paths.ROOT / path) for path in templates}
    return Inputs(stage, values, [dep for dep in deps if dep not in (*templates, keys.file(stage))])


def _parameters(stage: str) -> Section:
    if not stage.startswith("embed."):
        return params.load_all(settings.Params)
    from stages.core.embedding.settings import Params

    return params.load_all(Params)


def _renew(stage: str, key: Key) -> None:
    """Brings the key's file up to date, for a stage that is run without `resolve` before it."""
    if keys.file(stage).exists() and artifacts.read_record(keys.file(stage)) != key:
        keys.write(stage, key)
