"""What the benchmarks on the `benchmark` preset share: their options, work folder and results."""

import argparse
import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stages.core import errors, params, paths
from stages.core.pipeline.settings import Params

ROOT = Path(__file__).resolve().parents[1]
Results = dict[str, dict[str, float]]
FIRST_STAGES = ("resolve", "preflight", "prepare@openvino", "tokenize", "tune_float")
_RESULTS = Path("results.json")


@dataclass(frozen=True)
class Work:
    values: dict[str, Any]  # of params.yaml
    protocol: list[Any]
    results: Results

    def record(self, name: str, scores: dict[str, float]) -> None:
        self.results[name] = scores
        _RESULTS.write_text(json.dumps({"protocol": self.protocol, "results": self.results}))


def small_sizes() -> dict[str, Any]:
    """Returns the shipped parameters, with fixed small sizes, no mix, and exact scoring."""
    values = Params().model_dump()
    values["data"] |= {"samples": 112, "seqlen": 128, "mix": 0}
    values["finetune"]["epochs"] = 1
    values["compress"]["calibration_samples"] = 104
    values["evaluate"] = {"kv_cache_precision": "f16", "dynamic_quantization_group_size": 0}
    return values


def options(description: str | None, rows: Iterable[str], folder: str) -> argparse.Namespace:
    names = list(rows)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--train", type=Path, required=True, help="text to calibrate and tune on")
    parser.add_argument("--test", type=Path, required=True, help="other text, to score on")
    parser.add_argument("--test-windows", type=int, default=16)
    parser.add_argument("--model", help="instead of the preset's")
    parser.add_argument("--preset", type=Path, default=ROOT / "presets/benchmark.yaml")
    parser.add_argument("--only", nargs="*", choices=names, default=names)
    parser.add_argument("--folder", type=Path, default=ROOT / "out" / folder)
    given = parser.parse_args()
    for file in (given.train, given.test, given.preset):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    given.only = [name for name in names if name in given.only]
    given.test, given.folder = given.test.resolve(), given.folder.resolve()
    return given


@contextlib.contextmanager
def entered(given: argparse.Namespace) -> Iterator[Work]:
    """Inside, the current folder is the work folder, ready for the stages."""
    folder = given.folder
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copytree(ROOT / "data", folder / "data", dirs_exist_ok=True)
    shutil.copyfile(ROOT / "revisions.yaml", folder / "revisions.yaml")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))

    values = params.load(given.preset).model_dump(mode="json")
    values["data"]["source"] = str(given.train.resolve())
    if given.model:
        local = Path(given.model)
        values["model"] = str(local.resolve()) if local.exists() else given.model
    protocol = [values["model"], values["data"], str(given.test), given.test_windows]
    with contextlib.chdir(folder):
        work = Work(values, protocol, earlier_results(protocol))
        paths.PARAMS.write_text(yaml.safe_dump(values))
        yield work


def earlier_results(protocol: list[Any]) -> Results:
    if not _RESULTS.exists():
        return {}
    earlier = json.loads(_RESULTS.read_text())
    if earlier["protocol"] != protocol:
        raise errors.UserError(
            f"{Path.cwd()} holds results for another model or other data. Name another --folder."
        )
    return dict(earlier["results"])


def branch(home: Path, values: dict[str, Any], shared: Iterable[str]) -> None:
    """A folder with parameters of its own, and copies of the `shared` outputs."""
    for name in shared:
        shutil.copytree(f"out/{name}", home / "out" / name, dirs_exist_ok=True)
    (home / paths.PARAMS).write_text(yaml.safe_dump(values))
