"""`quantmill check`: prints the gates. It exits with 1 if one fails, and 2 if it cannot tell."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stages.core import params, paths
from stages.core.embedding import settings as embedding
from stages.core.embedding import verdict as embedding_gates
from stages.core.errors import UserError, first_line
from stages.core.evaluation import gates
from stages.core.pipeline import artifacts, failures, keys, pinning, pins
from stages.core.pipeline.sections import Section
from stages.core.report import pages

_SHOWN = 3


def main() -> int:
    """Returns the exit status."""
    embeds = Path("dvc.yaml").is_file() and b"stages.embed." in Path("dvc.yaml").read_bytes()
    try:
        p: Any = params.load_as(embedding.Params) if embeds else params.load()
        folder = paths.MODEL if embeds else p.export.entries()[0].folder
        if not paths.EVAL_METRICS.exists() or not folder.exists():
            raise UserError(f"there are no results here. Run `dvc repro`, or `dvc pull {folder}`.")
        metrics = json.loads(paths.EVAL_METRICS.read_bytes())
        changes = list(_changes(p, "embed.resolve" if embeds else "resolve"))
        if not embeds and tuple(metrics.get("formats", ())) != p.export.formats:
            changes.append("export.formats")
        if changes := list(dict.fromkeys(changes)):
            more = f", and {len(changes) - _SHOWN} more" * (len(changes) > _SHOWN)
            raise UserError(
                f"the results are out of date, since these have changed: "
                f"{', '.join(changes[:_SHOWN])}{more}. Run `dvc repro`, and check again."
            )
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if embeds:
        judged = embedding_gates.apply(p.gates, metrics, p.result_values())
    else:
        scores = metrics["formats"]
        judged = gates.together(
            {e.name: gates.apply(p, e, scores[e.name]) for e in p.export.entries()}
        )
    verdict = gates.described(judged)
    failures.run(lambda: print(pages.verdict_text(verdict)))
    return 0 if verdict["passed"] else 1


def _changes(p: Section, resolve: str) -> Iterator[str]:
    """Yields what differs from when the results were made.

    DVC sees code, libraries and data only through what `resolve` wrote, so that is looked at too.
    A clone that has pulled only the model lacks it, and is held to its parameters and dvc.lock.
    """
    for stage in keys.keyed(resolve, p):
        if keys.file(stage).exists():
            then, now = artifacts.read_record(keys.file(stage)), keys.of(stage, p)
            for part in ("params", "code", "libraries"):
                both = then.get(part, {}) | now[part]
                yield from (n for n in both if then.get(part, {}).get(n) != now[part].get(n))
    for file in sorted(paths.MODEL_PIN.parent.glob("*.json")):
        yield from (pin.name for pin in pins.read_all(file) if not pinning.is_current(pin))
    yield from _changes_that_dvc_sees()
    yield from _changed_parameters(type(p))


def _changes_that_dvc_sees() -> Iterator[str]:
    """An output that is only missing, as after `dvc pull`, does not outdate anything."""
    command = [sys.executable, "-m", "dvc", "status", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(
            f"`dvc status` fails here ({first_line(Exception(done.stderr))}). Mend that."
        )
    for entries in json.loads(done.stdout).values():
        for entry in entries:
            if entry == "changed command":
                yield "dvc.yaml"
            for files in entry.values() if isinstance(entry, dict) else ():
                changed = [name for name, state in files.items() if state in ("modified", "new")]
                yield from (name for name in changed if name != str(paths.PARAMS))


def _changed_parameters(recipe: type[Section]) -> list[str]:
    """No key has the names of models and data. Both files are read as DVC reads them."""
    try:
        locked, present = (YAML(typ="safe").load(file) for file in (Path("dvc.lock"), paths.PARAMS))
        then, now = (
            params.parse(json.dumps(values, default=str), "dvc.lock", recipe).result_values()
            for values in (locked["stages"]["resolve"]["params"]["params.yaml"], present)
        )
    except (FileNotFoundError, KeyError, UserError):  # No run of this version is recorded there.
        return [str(paths.PARAMS)]
    return [name for name in now if then[name] != now[name] and not name.startswith("wandb.")]


if __name__ == "__main__":
    sys.exit(main())
