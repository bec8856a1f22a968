"""The table of `quantmill compare`, and the runs that it reads from DVC."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from stages.core.embedding import scores as embedding_scores
from stages.core.report import comparison, experiments
from stages.core.report.experiments import Experiment

NOISE = [0.004, -0.004, 0.003, -0.003]
BASE = {"lr": 2e-4, "seed": 0, "data.samples": 9, "wwb.samples": 9, "compress.size_mb": None}


def run(name, kl, params=None, noise=0, passed=True, data="a", cached=True, loss=1.0):
    metrics = {"kl": kl, "similarity": 0.8, "size_mb": 86, "kl_against": "m", "loss": loss}
    outputs = {"out/original_evaluation": data}
    made = Experiment(name, name, BASE | (params or {}), metrics | {"passed": passed}, "", outputs)
    each = {
        key: [metrics[key] + noise * one for one in NOISE] for key in ("kl", "loss", "similarity")
    }
    vars(made)["details"] = each if cached else None
    return made


def test_it_orders_the_runs_and_marks_what_cannot_be_told_apart():
    waiting = Experiment("waiting", "w", BASE | {"lr": 1.0}, {}, "queued", {})
    found = [
        waiting,
        run("large", 0.01, {"compress.size_mb": 95}, passed=False),
        run("worse", 0.07, {"lr": 5e-4}, noise=1),
        run("close", 0.051, {"lr": 5e-5}, noise=1),
        run("best", 0.05),
        run("elsewhere", 0.08, {"data.samples": 99}, data="b"),
        run("pulled", 0.09, cached=False),
    ]
    header, *rows = (line.split() for line in comparison.table(found).splitlines())
    assert header == [
        "Experiment",
        "lr",
        "data.samples",
        "size_mb",
        "KL",
        "Similarity",
        "MB",
        "Verdict",
    ]
    assert rows[:7] == [
        ["best", "0.0002", "9", "null", "0.0500", "0.800", "86.0", "passed"],
        ["close", "5e-05", "9", "null", "0.0510~", "0.800~", "86.0", "passed"],
        ["worse", "0.0005", "9", "null", "0.0700", "0.800~", "86.0", "passed"],
        ["elsewhere", "0.0002", "99", "null", "0.0800!", "0.800~", "86.0", "passed"],
        ["pulled", "0.0002", "9", "null", "0.0900?", "0.800?", "86.0", "passed"],
        ["large", "0.0002", "9", "95", "0.0100", "0.800~", "86.0", "FAILED"],
        ["waiting", "1", "9", "null", "queued"],
    ]
    assert [row[0] for row in rows[8:]] == ["~", "!", "?"]


def test_many_long_parameters_fit_in_100_columns_and_none_is_lost():
    def values(mark):
        return {f"section.key_{n}": f"{mark}{n}" + "-long" * n for n in range(12)}

    text = comparison.table([run("x" * 60, 0.05, values("a")), run("y", 0.06, values("b"))])
    assert max(map(len, text.splitlines())) <= 100
    assert all(f"key_{n}" in text and f"b{n}" in text for n in range(12))


def test_after_sft_the_loss_orders_them():
    sft = {"finetune.objective": "sft"}
    text = comparison.table([run("near", 0.05, sft, loss=2.0), run("learnt", 0.3, sft, loss=1.5)])
    assert [line.split()[:2] for line in text.splitlines()[:3]] == [
        ["Experiment", "Loss"],
        ["learnt", "1.5000"],
        ["near", "2.0000"],
    ]


def test_the_task_score_leads_and_a_program_gets_the_same_rows():
    runs = [
        run("near", 0.01),
        run("right", 0.09, {"lr": 1.0}),
        run("own", 0.02, {"task.scorer": "a.py:f"}),
    ]
    for made, scores in zip(runs, ([1, 0, 1, 0], [1, 1, 1, 0], [1, 0, 0, 0]), strict=True):
        made.metrics["task_score"], made.details["task_score"] = sum(scores) / 4, scores
    assert [row[:3] for row in cells(runs)[:4]] == [
        ["Experiment", "lr", "Task"],
        ["right", "1", "75.0%"],
        ["near", "0.0002", "50.0%~"],
        ["own", "0.0002", "25.0%!"],
    ]
    rows = comparison.rows(runs)
    assert [(r["name"], r["scores"]["task_score"], r["marks"].get("task_score")) for r in rows] == [
        ("right", 0.75, None),
        ("near", 0.5, "~"),
        ("own", 0.25, "!"),
    ]
    assert rows[0]["params"] == {"lr": 1.0} and rows[0]["passed"]


def cells(found):
    return [line.split() for line in comparison.table(found).splitlines()]


def test_a_run_shows_the_scores_that_it_has():
    quick, older = run("quick", 0.04), run("older", 0.07, noise=1)
    del quick.metrics["similarity"]
    quick.metrics["worst_kl"], quick.details["similarity"] = 0.11, []
    assert cells([older, quick]) == [
        ["Experiment", "KL", "Worst", "KL", "Similarity", "MB", "Verdict"],
        ["quick", "0.0400", "0.1100", "86.0", "passed"],
        ["older", "0.0700", "0.800", "86.0", "passed"],
    ]
    assert "Similarity" not in cells([quick])[0]


def test_embedding_models_are_ordered_by_their_highest_scores():
    scores = list(range(30))

    def retriever(name, cosines, hits, cases="a"):
        metrics = {"spearman": embedding_scores.spearman(cosines, scores), "size_mb": 9}
        metrics |= {"composed_recall_at_1": hits / 20, "passed": True}
        made = Experiment(name, name, {}, metrics, "", {"out/cases": cases})
        ranks = {"dress": [1] * hits + [2] * (20 - hits)}
        vars(made)["details"] = {"cosines": cosines, "scores": scores, "ranks": ranks}
        return made

    found = [
        retriever("reversed", scores[::-1], 9),
        retriever("close", [1, 0, *scores[2:]], 2),
        retriever("elsewhere", scores, 1, cases="b"),
        retriever("best", scores, 10),
    ]
    assert [row[:3] for row in cells(found)[:5]] == [
        ["Experiment", "Spearman", "Composed@1"],
        ["best", "1.000", "0.500"],
        ["elsewhere", "1.000!", "0.050!"],
        ["close", "1.000~", "0.100"],
        ["reversed", "-1.000", "0.450~"],
    ]


def test_it_reads_new_runs_and_those_of_the_last_release(tmp_path, monkeypatch, capsys):
    def command(*words):
        subprocess.run(words, check=True, capture_output=True)

    def commit(kl, folder, formats, more):
        made = run("", kl, noise=kl > 0.05)
        files = {"metrics/eval.json": made.metrics | more}
        files[f"{folder}/details.json"] = made.details | {"prompts": [{"similarity": 0.8}] * 4}
        if more:
            Path("out/replies.csv").write_text("row,gguf-95.5_score\n1,1\n2,0\n", "utf-8-sig")
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(json.dumps(content))
        Path("params.yaml").write_text(yaml.safe_dump({"export": {"formats": formats}}))
        command("git", "add", ".")
        command("git", "-c", "user.name=a", "-c", "user.email=a@b.c", "commit", "-m", folder)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DVC_NO_ANALYTICS", "1")
    command("git", "init")
    command(sys.executable, "-m", "dvc", "init")
    Path("dvc.yaml").write_text("metrics: [metrics/eval.json]")
    commit(0.051, "out/evaluation", ["gguf"], {})
    formats = {"gguf-95.5": {"passed": True}, "compressed-tensors": {"passed": True}}
    commit(0.05, "out/scores/gguf-95.5", list(formats), {"formats": formats, "task_score": 0.5})
    comparison.main(["--num", "2"])
    _, new, old, *_ = capsys.readouterr().out.splitlines()
    assert "0.0500 " in new and "0.0510~" in old and "0.800~" in old
    assert experiments.read([])[0].details["task_score"] == [1, 0]
    comparison.main(["--json", "--num", "2"])
    assert [row["scores"]["kl"] for row in json.loads(capsys.readouterr().out)] == [0.05, 0.051]
