"""Reads the experiments from DVC's own records: `dvc exp show`, and the outputs in its cache."""

import csv
import io
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from stages.core import paths
from stages.core.errors import UserError, first_line

_WORKSPACE = "workspace"
_SHARES = ("acc", "exact_match", "f1", "pass", "prompt_level")  # lm-eval's scores from 0 up to 1


@dataclass(frozen=True)
class Experiment:
    """A commit, an experiment or the workspace."""

    name: str
    revision: str
    params: dict[str, Any]  # by their dotted names
    metrics: dict[str, Any]  # empty until it has finished
    state: str  # why there are no metrics, such as `queued`
    outputs: dict[str, str]  # the hash of each, and of each dependency

    @cached_property
    def details(self) -> dict[str, Any] | None:
        """The export's score on each test sequence, prompt or case, if DVC's cache has them."""
        formats = self.metrics.get("formats", ())
        listed = [name for name in self.params.get("export.formats") or () if name in formats]
        # The embedding pipeline has one export, and so has a run of an earlier release.
        scores = paths.SCORES / listed[0] if listed else paths.EVALUATION
        if not (text := self._output(scores / paths.DETAILS)):
            return None
        details: dict[str, Any] = json.loads(text)
        details["similarity"] = [row["similarity"] for row in details.get("prompts", ())]
        if listed and "task_score" in self.metrics and (text := self._output(paths.REPLIES_TABLE)):
            csv.field_size_limit(max(len(text), csv.field_size_limit()))
            rows = csv.DictReader(io.StringIO(text, newline=""))
            details["task_score"] = [float(row[f"{listed[0]}_score"]) for row in rows]
        return details

    def _output(self, path: Path) -> str | None:
        import dvc.api
        from dvc.exceptions import DvcException

        file, revision = str(path), None
        if self.revision != _WORKSPACE:  # In a commit, paths start at git's root, as above embed/.
            folder = subprocess.check_output(["git", "rev-parse", "--show-prefix"], text=True)
            file, revision = folder.rstrip("\n") + file, self.revision
        try:
            return str(dvc.api.read(file, rev=revision, encoding="utf-8"))
        except (DvcException, OSError):
            return None


def read(options: list[str]) -> list[Experiment]:
    """Returns what `dvc exp show` lists with these options, and the workspace if it is new."""
    command = [sys.executable, "-m", "dvc", "exp", "show", "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(
            f"`dvc exp show` failed ({first_line(Exception(done.stderr))}). "
            "Run this in the folder of dvc.yaml, after a first `git commit`."
        )
    workspace, *runs = _all(json.loads(done.stdout))
    # A commit from before any run, or a workspace that repeats another row, says nothing.
    repeats = any(run.metrics == workspace.metrics for run in runs)
    return [run for run in [workspace] * (not repeats) + runs if run.metrics or run.state]


def _all(commits: list[dict[str, Any]]) -> Iterator[Experiment]:
    for commit in commits:
        yield _parsed(commit, commit.get("name"), "")
        for run in commit.get("experiments") or ():
            state = (run.get("executor") or {}).get("state", "success")
            yield _parsed(run["revs"][0], run.get("name"), "" if state == "success" else state)


def _parsed(record: dict[str, Any], name: str | None, state: str) -> Experiment:
    data = record.get("data") or {}

    def content(kind: str, file: object) -> dict[str, Any]:
        return dict((data.get(kind) or {}).get(str(file), {}).get("data") or {})

    params: dict[str, Any] = {}
    for key, value in content("params", paths.PARAMS).items():
        inner = value.items() if isinstance(value, dict) else [("", value)]
        params |= {f"{key}.{part}".rstrip("."): setting for part, setting in inner}
    # One that has not finished still has the metrics of the commit that it started from.
    metrics = {} if state else content("metrics", paths.EVAL_METRICS)
    tasks = content("metrics", paths.LM_EVAL_METRICS).values() if metrics else ()
    shares = [
        [v for k, v in task.items() if k.startswith(_SHARES) and "stderr" not in k]
        for task in tasks
    ]
    if firsts := [scores[0] for scores in shares if scores]:
        metrics["lm_eval"] = fmean(firsts)
    if "exact_match" in metrics:  # A run of an earlier release has only these.
        metrics.setdefault("task_score", metrics.get("reply_similarity", metrics["exact_match"]))
    files = (data.get("deps") or {}) | (data.get("outs") or {})
    outputs = {path: file.get("hash") for path, file in files.items()}
    revision = record["rev"]
    title = name or (revision if revision == _WORKSPACE else revision[:7])
    return Experiment(title, revision, params, metrics, state, outputs)
