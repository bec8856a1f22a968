"""The record of what a verdict is a verdict on: parameters, code, libraries, inputs and exports.

`resolve` gathers all but the exports into one file, on which `evaluate` depends. So any change
renews the record, even one that leaves every artifact as it was. This needs no torch.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stages.core import paths
from stages.core.errors import UserError
from stages.core.pipeline import artifacts, digests, keys, pinning, pins, presence
from stages.core.pipeline.sections import Section

VERSION = "0.1.0"  # of Quantmill. It is in no key, and pyproject.toml reads it here.
Record = dict[str, Any]
# The parameters that have no say in which inputs are pinned.
_PIN_NOTHING = re.compile(
    r"lr|seed|(gates|compress|rotate|export|speed|lora)\..*|finetune\.(?!objective|select_by).*"
)


@dataclass
class Differences:
    """Between a record and this checkout, by the names that the user knows."""

    parameters: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)  # models and data with other content
    absent: list[str] = field(default_factory=list)  # those that are only not here
    moved: dict[str, str] = field(default_factory=dict)  # the new path of the same content

    def place(self, name: str) -> str:
        """Returns where a recorded input is now, also one within a folder that has moved."""
        for old, new in self.moved.items():
            if name != old and Path(name).is_relative_to(old):
                return str(Path(new, Path(name).relative_to(old)))
        return self.moved.get(name, name)


def resolve(evaluate: str, p: Section, pin_inputs: Callable[[], None]) -> None:
    """Pins the inputs, and writes the keys and the record of the pipeline that ends in `evaluate`.

    A clone that lacks an input takes the verdict's pins, as long as it asks for the same inputs.
    """
    if inputs := _recalled(p):
        for name, pinned in inputs["pins"].items():
            pins.write_all(paths.PINS / name, list(map(pins.parsed, pinned)))
    else:
        pin_inputs()
        stored = pins.stored()
        inputs = {
            "pins": {name: list(map(asdict, pinned)) for name, pinned in stored.items()},
            "inputs": {pin.name: presence.of_input(pin) for pin in pins.local(stored.values())},
        }
    keys.write_all(evaluate, p)
    artifacts.write_record(paths.PROVENANCE, **recipe(evaluate, p), **inputs)


def _recalled(p: Section) -> Record | None:
    try:
        record = read_verdict()
    except UserError:
        return None
    local = pins.local(_pins(record))
    if all(paths.locate(pin.name).exists() and not pin.is_model for pin in local):
        return None
    differences = compare(record, p)
    # A folder of data may have lost a file on purpose, and can be read as it is.
    models = {pin.name for pin in local if pin.is_model}
    absent = [n for n in differences.absent if n in models or not paths.locate(n).exists()]
    if (
        not absent
        or differences.inputs
        or not all(map(_PIN_NOTHING.fullmatch, differences.parameters))
    ):
        return None
    print(f"not on this machine, and taken to be as the verdict records: {', '.join(absent)}")
    return {
        "pins": {
            file: [pin | {"name": differences.place(pin["name"])} for pin in pinned]
            for file, pinned in record["pins"].items()
        },
        "inputs": {differences.place(name): held for name, held in record["inputs"].items()},
    }


def recipe(evaluate: str, p: Section) -> Record:
    """Returns the parameters, code and libraries of that stage and of all that lead to it."""
    record: Record = {"parameters": _parameters(p), "derived": {}, "code": {}, "libraries": {}}
    stages = keys.leading_to(evaluate, p)
    for stage in stages:
        if keys.file(stage) in keys.dependencies(stage):
            key = keys.of(stage, p)
            record["code"] |= key["code"]
            record["libraries"] |= key["libraries"]
            derived = key["params"].keys() - p.result_values().keys()
            record["derived"] |= {name: key["params"][name] for name in derived}
        for path in keys.dependencies(stage):
            if path.parts[0] == "stages":
                record["code"][path.as_posix()] = digests.of(paths.ROOT / path)[:16]
    wiring = {
        name: [stage["cmd"], stage.get("deps")]
        for name, stage in keys.declared(evaluate).items()
        if name in {stage.partition("@")[0] for stage in stages}
    }
    record["code"]["dvc.yaml"] = _digest(wiring)
    return {name: dict(sorted(part.items())) for name, part in record.items()}


def compare(record: Record, p: Section) -> Differences:
    """Holds the parameters, and the models and data that they name, against the record."""
    differences, then, now = Differences(), record["parameters"], _parameters(p)
    local = {pin.name: pin for pin in pins.local(_pins(record))}

    def state(name: str, place: str) -> presence.State:
        placed = replace(local[name], name=place)
        if pins.kind_of_file(placed) != pins.kind_of_file(local[name]):
            return "changed"  # The same bytes are other rows under another ending.
        return presence.input_state(placed, record["inputs"][name])

    moved, unmoved = {}, set()
    for parameter in then | now:
        old, new = (dict(pins.leaves(values.get(parameter))) for values in (then, now))
        for position in old | new:
            name, place = old.get(position), new.get(position)
            if position in old.keys() & new.keys() and name == place:
                unmoved.add(name)
            elif name in local and isinstance(place, str) and state(name, place) == "same":
                moved[name] = place
            elif parameter not in differences.parameters:
                differences.parameters.append(parameter)
    differences.moved = {name: place for name, place in moved.items() if name not in unmoved}
    for name in local:
        place = differences.place(name)
        if (now_is := state(name, place)) != "same":
            (differences.absent if now_is == "absent" else differences.inputs).append(place)
    on_hub = (pin for pin in pins.with_bases(_pins(record)) if pin.kind == "hub")
    differences.inputs += dict.fromkeys(pin.name for pin in on_hub if not pinning.is_held(pin))
    return differences


def of_run(resolved: Path, evaluate: str, p: Section) -> Record:
    """Returns the record for the stage that gives the verdict, from that of `resolve`.

    It refuses artifacts of other keys, as after `dvc repro --single-item`.
    """
    if "DVC_STAGE" in os.environ and (stale := next(_stale_stages(evaluate, p), None)):
        raise UserError(
            f"{stale} has not run with these parameters, code and data, so there is nothing to "
            "judge. Run `dvc repro`, with no stage frozen."
        )
    return {"quantmill": VERSION, **artifacts.read_record(resolved), **recipe(evaluate, p)}


def _stale_stages(evaluate: str, p: Section) -> Iterator[str]:
    """DVC writes each stage into dvc.lock as soon as it has run."""
    locked = YAML(typ="safe").load(Path("dvc.lock"))["stages"] if Path("dvc.lock").exists() else {}
    stages = {s: locked.get(s.removeprefix("embed.")) for s in keys.leading_to(evaluate, p)[:-1]}
    made = {out["path"]: out["md5"] for s in stages.values() if s for out in s.get("outs", ())}
    for stage, ran in stages.items():
        if not ran:
            yield stage
            continue
        for dep in ran.get("deps", ()):
            path, now = Path(dep["path"]), made.get(dep["path"], dep.get("md5"))
            if path == keys.file(stage):
                now = _md5(artifacts.record_text(**keys.of(stage, p)).encode())
            elif path.parent == paths.PINS:
                now = _md5(path.read_bytes())
            if dep.get("md5") != now:
                yield stage


def write_verdict(
    file: Path, made_of: Record, verdict: Record, metrics: Record, exports: Iterable[Path]
) -> None:
    """Stores the verdict with all that it is a verdict on."""
    record = {"format": artifacts.FORMAT, "verdict": verdict, **made_of}
    record["metrics"] = _digest(metrics)
    record["exports"] = {folder.as_posix(): digests.listing(folder) for folder in exports}
    # As a metric, git carries it and DVC's run cache restores it. In a list, no table shows it.
    artifacts.write_json(file, {"record": [record]})


def read_verdict() -> Record:
    """Returns what `write_verdict` stored."""
    try:
        record: Record = json.loads(paths.VERDICT.read_bytes())["record"][0]
    except FileNotFoundError:
        raise UserError("there are no results here. Run `dvc repro`.") from None
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{paths.VERDICT} is damaged, as by a merge. Run `dvc repro` to write it again."
        ) from error
    return record


def has_metrics(record: Record) -> bool:
    """Whether metrics/eval.json holds the scores that were judged."""
    try:
        return bool(_digest(json.loads(paths.EVAL_METRICS.read_bytes())) == record["metrics"])
    except (FileNotFoundError, ValueError):
        return False


def _parameters(p: Section) -> Record:
    return {name: v for name, v in p.result_values().items() if not name.startswith("wandb.")}


def _pins(record: Record) -> list[list[pins.Pin]]:
    return [list(map(pins.parsed, pinned)) for pinned in record["pins"].values()]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
