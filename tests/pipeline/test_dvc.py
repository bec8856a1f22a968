"""Real `dvc` on a tiny model: what reruns, what is restored, and what is left alone."""

import json
import subprocess
import sys
from pathlib import Path

import tiny
import yaml
from real_dvc import append, commit, edit, ran, scores, shell, stages_in

STAGES = yaml.safe_load((tiny.ROOT / "dvc.yaml").read_text())["stages"]
SHARED = STAGES.keys() - tiny.FOREACH
MODEL = "out/gguf/model.gguf"
AFTER_A_NEW_LIST = {"resolve", "preflight", "evaluate"}


def of_entry(entry, stages=tiny.FOREACH):
    return {f"{stage}@{entry}" for stage in stages}


def assert_a_failed_gate_loses_nothing(repository):
    weights, baseline = repository.read(MODEL), scores()
    repository.set({"gates.max_kl": 1e-6})
    assert "out of date" in shell("quantmill check", status=2)
    assert ran("dvc repro") == {"resolve", "evaluate"}
    assert shell("quantmill check", status=1).startswith("FAILED: KL divergence")
    failed = {"gguf": baseline["formats"]["gguf"] | {"passed": False}}
    assert scores() == baseline | {"passed": False, "formats": failed}
    assert repository.read(MODEL) == weights
    assert all(b"FAILED" in repository.read(f"out/{n}") for n in ("report.html", "gguf/README.md"))

    # `dvc status` sees neither of these.
    for file, addition, named in [
        ("stages/core/quant/grid.py", "LOGIC = True\n", "stages.core.quant.grid"),
        ("../text.txt", "More.\n", "../text.txt"),
    ]:
        before = repository.read(file)
        append(file, addition)
        assert named in shell("quantmill check", status=2)
        Path(file).write_bytes(before)
    repository.set({"model": "another/model"})
    assert "changed: model" in shell("quantmill check", status=2)
    shell("git checkout .")


def assert_a_queued_sweep_is_compared():
    shell("dvc exp remove --all-commits")
    shell("dvc exp run --queue --name sweep -S lr=5e-4 -S gates.max_kl=1,1e-6")
    assert shell("quantmill compare").count("queued") == 2
    shell("dvc exp run --run-all")
    lines = shell("quantmill compare").splitlines()
    header, *rows = (line.split() for line in lines[:4])
    assert header == [
        "Experiment",
        "max_kl",
        "lr",
        "KL",
        "Worst",
        "KL",
        "Similarity",
        "MB",
        "Verdict",
    ]
    assert sorted(row[1:3] for row in rows) == [
        ["1", "0.0005"],
        ["1e-06", "0.0005"],
        ["auto", "0.002"],
    ]
    assert [row[-1] for row in rows] == ["passed", "passed", "FAILED"] and rows[2][0] == "sweep-2"
    assert float(rows[0][3]) <= float(rows[1][3].rstrip("~"))
    assert max(map(len, lines)) <= 100 and not set("?!") & set("".join(lines))


def assert_the_rules_of_keys(repository, monkeypatch):
    """Each stage that reruns here gives what it gave before, so that no later one follows."""
    repository.set({"finetune.microbatch_size": 2, "finetune.gradient_checkpointing": True})
    repository.set({"finetune.processes": 2, "finetune.sharding": "fsdp", "teacher.batch_size": 3})
    repository.set({"finetune.checkpoint_seconds": 9, "wwb.batch_size": 2})
    edit("stages/core/train/loop.py", "The one training loop", "The loop")
    edit("stages/core/train/loop.py", "so training has stopped", "so it ends")
    append("stages/core/paths.py", "# a comment\n")
    assert ran("dvc repro") == {"resolve"}
    shell("git checkout params.yaml")

    append("stages/core/train/loop.py", "LOGIC = True\n")
    assert set(json.loads(shell("dvc status --json"))) <= {"resolve"}  # It cannot see that yet.
    assert ran("dvc repro") == {"resolve", "rotate", "tune_float", "finetune@gguf", "evaluate"}
    assert shell("quantmill check").startswith("PASSED")

    upgrade = Path("../site/matplotlib-99.dist-info")
    upgrade.mkdir(parents=True)
    (upgrade / "METADATA").write_text("Metadata-Version: 2.1\nName: matplotlib\nVersion: 99\n")
    monkeypatch.setenv("PYTHONPATH", str(upgrade.parent.resolve()))
    assert ran("dvc repro") == {"resolve", "evaluate"}


OWN_STAGE = """
from pathlib import Path

from stages.core.params import load
from stages.core.running import run

{declaration}

def rate():
    cfg = load()
    return cfg.lr

def main():
    Path("out/mine.txt").write_text(str(rate()))

if __name__ == "__main__":
    run(main)
"""
OWN_ENTRY = "  mine: {cmd: python -m stages.mine, deps: [out/keys/mine.json], outs: [out/mine.txt]}"


def test_a_stage_of_ones_own_reruns_when_what_it_reads_changes(repository):
    def reruns(declaration, values):
        Path("stages/mine.py").write_text(OWN_STAGE.format(declaration=declaration))
        repository.set(values)
        return "mine" in ran("dvc repro mine")

    append("dvc.yaml", OWN_ENTRY)
    assert reruns("", {}) and reruns("", {"lr": 0.5})
    assert reruns('PARAMS = "lr"', {}) and not reruns('PARAMS = "lr"', {"seed": 1})
    assert reruns('PARAMS = "lr"', {"lr": 0.25}) and repository.read("out/mine.txt") == b"0.25"
    edit("stages/mine.py", '"lr"', '"seed"')
    assert "reads lr, which it does not declare" in shell("dvc repro mine", status=255)


def assert_a_gguf_alone_needs_no_openvino(repository, imported):
    order = stages_in(shell("dvc exp run -S export.formats=[gguf]"))
    assert set(order) == SHARED | of_entry("gguf")
    assert order[:4] == ["resolve", "merge", "preflight", "prepare@gguf"]
    packages = set(imported.read_text().split())
    assert "gguf" in packages and not packages & {"openvino", "optimum", "nncf"}
    assert not list(Path("out").rglob("*.xml"))
    assert repository.read(MODEL).startswith(b"GGUF")
    assert all(b"PASSED" in repository.read(f"out/{n}") for n in ("report.html", "gguf/README.md"))
    assert {"initial", "baseline", "original"} <= scores().keys()
    assert shell("quantmill check").startswith("PASSED")


def assert_entries_come_and_go(repository):
    weights, alone = repository.read(MODEL), scores()
    repository.set({"export.formats": ["gguf", "openvino"]})
    assert "export.formats" in shell("quantmill check", status=2)
    assert ran("dvc repro") == AFTER_A_NEW_LIST | of_entry("openvino")
    both, graph = scores(), repository.read("out/model/openvino_model.bin")
    assert list(both["formats"]) == ["gguf", "openvino"] and repository.read(MODEL) == weights
    assert both["formats"]["gguf"] == alone["formats"]["gguf"]
    assert shell("quantmill check").startswith("PASSED")

    repository.set({"export.formats": ["gguf"]})
    assert ran("dvc repro") <= AFTER_A_NEW_LIST and scores() == alone
    assert not Path("out/model/openvino_model.bin").exists()
    repository.set({"export.formats": ["gguf", "openvino"]})
    assert ran("dvc repro") <= AFTER_A_NEW_LIST and scores() == both
    assert repository.read("out/model/openvino_model.bin") == graph
    repository.set({"export.formats": ["gguf"]})
    shell("dvc repro")
    assert shell("quantmill check").startswith("PASSED")


def assert_a_new_rate_only_tunes_again(repository):
    weights, baseline = repository.read(MODEL), scores()
    tuning = of_entry("gguf", ["finetune", "export", "score", "lm_eval"])
    # `tune_float` only writes the same marker again.
    assert ran("dvc exp run -S lr=5e-4") == {"resolve", "tune_float", *tuning, "evaluate"}
    difference = json.loads(shell("dvc metrics diff --json"))["metrics/eval.json"]
    assert difference["kl"]["diff"] != 0 and "initial.kl" not in difference
    assert difference["tuning.loss_after"]["diff"] != 0
    plots = json.loads(shell("dvc plots diff --json"))
    assert plots["data"].keys() == {"metrics/loss.csv", "metrics/validation.csv"}
    assert not plots.get("errors")

    assert ran(f"dvc exp run -S lr={tiny.SMALL_RUN['lr']}") == {"resolve"}
    assert scores() == baseline and repository.read(MODEL) == weights

    # The same experiment in a copy of the workspace, as `--queue` runs it, is found in the cache.
    assert ran("dvc exp run --temp -S lr=5e-4") == {"resolve"}
    shell("git checkout .")


def test_a_change_reruns_what_it_touches_and_nothing_else(repository, imported, monkeypatch):
    commit()
    assert_a_gguf_alone_needs_no_openvino(repository, imported)
    assert_entries_come_and_go(repository)
    commit()
    assert_a_new_rate_only_tunes_again(repository)
    assert_a_failed_gate_loses_nothing(repository)
    assert_a_queued_sweep_is_compared()
    assert_the_rules_of_keys(repository, monkeypatch)

    # `references` runs again, but what it leaves for tuning stays the same.
    repository.set({"wwb.samples": 3, "selection.samples": 2, "compress.lora_rank": 4})
    assert ran("dvc repro compress references") == {"resolve", "references", "tune_float"}

    append("../text.txt", "One more line of text, long enough to count as a new one.\n")
    assert ran("dvc repro tokenize") == {"resolve", "preflight", "tokenize"}


ALL_STAGES = """
import pathlib, sys, runs, tiny
tiny.Project(pathlib.Path()).run(*runs.STAGES)
assert not {"openvino", "optimum", "nncf"} & sys.modules.keys()
"""


def test_compressed_tensors_alone_needs_no_openvino(repository, monkeypatch):
    repository.set({"export.formats": ["compressed-tensors"], "compress.init": "gptq"})
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT / "tests"))
    subprocess.run([sys.executable, "-c", ALL_STAGES], check=True)
    shell("dvc commit --force")
    assert shell("quantmill check").startswith("PASSED")
    pages = "report.html", "compressed_tensors/README.md"
    assert all(b"PASSED" in repository.read(f"out/{name}") for name in pages)
    assert not list(Path("out").rglob("*.xml"))
