"""`quantmill check` holds a checkout to the verdict's record, whatever else has run since."""

import json
import shutil
from pathlib import Path

import pytest
from real_dvc import append, commit, edit, shell

from stages import resolve
from stages.core import params, paths
from stages.core.errors import UserError
from stages.core.pipeline import artifacts, check, keys, pins, provenance

VERDICT = {"passed": True, "sentence": "PASSED.", "table": [["Gate"]], "advice": [], "gates": []}


@pytest.fixture
def judged(repository, checkpoint, monkeypatch):
    """A committed verdict on a model and data that git ignores, and on prompts that it tracks."""
    monkeypatch.setattr(paths, "ROOT", repository.folder)
    shutil.copytree(checkpoint, "models/tiny")
    Path("rows").mkdir()
    for name in ("rows/a.txt", "rows/b.txt", "test.txt"):
        Path(name).write_text(f"The text of {name}.")
    append(".gitignore", "/models\n/rows\n")
    repository.set({"model": "models/tiny", "data.source": ["rows"], "data.test": "test.txt"})
    judge()
    return repository


def judge():
    resolve.main()
    artifacts.write_manifest(paths.MODEL)
    artifacts.write_json(paths.EVAL_METRICS, metrics := {"passed": True})
    made_of = provenance.of_run(paths.PROVENANCE, "evaluate", params.load())
    provenance.write_verdict(paths.VERDICT, made_of, VERDICT, metrics, [paths.MODEL])
    commit()


def seen():
    outcome = check.outcome()
    return outcome["status"], outcome["changed"], outcome["absent"]


def stored_keys():
    files = [*paths.KEYS.iterdir(), *paths.PINS.iterdir()]
    return {file.name: file.read_bytes() for file in files}


def test_an_edit_is_named_also_after_resolve_has_run_again(judged):
    for change, name in [
        (lambda: judged.set({"lr": 0.5}), "lr"),
        (lambda: judged.set({"gates.max_kl": 9.0}), "gates.max_kl"),
        (lambda: judged.set({"data.source": ["rows", "test.txt"]}), "data.source"),
        (lambda: append("stages/core/quant/grid.py", "LOGIC = 1\n"), "stages.core.quant.grid"),
        (lambda: append("stages/core/texts/calibration.jsonl", "\n"), "stages/core/texts"),
        (lambda: edit("dvc.yaml", "out/kinds,", "out/kinds, out/merged,"), "dvc.yaml"),
        (lambda: append("data/eval_prompts.txt", "Why?\n"), "data/eval_prompts.txt"),
        (lambda: edit("metrics/eval.json", "true", "false"), "metrics/eval.json"),
    ]:
        change()
        resolve.main()
        assert seen() == (2, [name], [])
        shell("git checkout .")
        assert seen() == (0, [], [])
    append("stages/core/quant/grid.py", "# a comment\n")
    judged.set({"finetune.microbatch_size": 1, "wandb.offline": True})
    assert seen() == (0, [], [])


def test_an_absent_input_is_told_from_a_changed_one(judged, capsys):
    Path("rows/b.txt").unlink()
    assert seen() == (2, ["rows"], [])
    shutil.rmtree("rows")
    Path("models/tiny/model.safetensors").unlink()
    assert seen() == (0, [], ["rows", "models/tiny"])
    assert check.main() == 0 and "not checked: rows, models/tiny." in capsys.readouterr().out

    judged.set({"model": "models/another"})
    assert check.main(as_json=True) == 2
    said = json.loads(capsys.readouterr().out)
    assert said["changed"] == ["model"] and "on a machine that has models/tiny" in said["error"]
    shell("git checkout .")
    shell("git rm test.txt")
    commit()
    assert seen()[:2] == (2, ["test.txt"])


def test_a_clone_that_lacks_an_input_resolves_the_same_keys_unless_it_names_another(judged):
    before = stored_keys()
    for folder in ("models", "rows", "out"):
        shutil.rmtree(folder)
    resolve.main()
    assert stored_keys() == before
    judged.set({"gates.max_kl": 9.0})
    resolve.main()
    renewed = {name for name, key in stored_keys().items() if key != before[name]}
    assert renewed == {"evaluate.json", "provenance.json"}
    judged.set({"lr": 0.5, "data.test": shutil.move("test.txt", "held.txt")})
    resolve.main()
    assert pins.read(paths.TEST_PIN).name == "held.txt"
    with pytest.raises(UserError, match="models/tiny is not on this machine"):
        pins.fetch(pins.read(paths.MODEL_PIN))
    judged.set({"model": "./models/another"})
    with pytest.raises(UserError, match="is not a folder with a config"):
        resolve.main()


def test_a_dot_in_the_name_of_an_absent_folder_is_no_file_ending(judged):
    judged.set({"data.source": [shutil.move("rows", "rows.v2")]})
    append(".gitignore", "/rows.v2\n")
    judge()
    before = stored_keys()
    for folder in ("rows.v2", "out"):
        shutil.rmtree(folder)
    resolve.main()
    assert stored_keys() == before


def test_the_same_bytes_under_another_ending_are_other_data(judged):
    judged.set({"data.test": shutil.move("test.txt", "test.csv")})
    status, changed, _ = seen()
    assert status == 2 and "data.test" in changed


def test_an_input_is_known_by_its_content_wherever_it_lies(judged):
    before = stored_keys()
    for old, new in [("models/tiny", "../other"), ("rows", "../texts"), ("test.txt", "held.txt")]:
        shutil.move(old, new)
    judged.set({"model": "../other", "data.source": ["../texts"], "data.test": "held.txt"})
    resolve.main()
    renewed = {name for name, key in stored_keys().items() if key != before[name]}
    assert {name for name in renewed if ".places" not in name} == {"provenance.json"}
    assert seen() == (0, [], [])
    append("../texts/a.txt", "More.")
    assert seen()[:2] == (2, ["data.source"])


def test_an_edit_to_data_that_dvc_tracks_shows_without_the_data(judged):
    shell("git rm --cached test.txt")
    shell("dvc add test.txt")
    judge()
    Path("test.txt").unlink()
    assert seen() == (0, [], ["test.txt"])
    edit("test.txt.dvc", "md5: ", "md5: 0")
    assert seen() == (2, ["test.txt"], [])


def test_the_export_must_be_the_one_that_was_judged(judged):
    append(paths.MODEL / "manifest.json", " ")
    assert seen() == (2, ["out/model"], []) and "dvc checkout" in check.outcome()["error"]
    shutil.rmtree(paths.MODEL)
    assert "Run `dvc pull out/model`" in check.outcome()["error"]
    paths.VERDICT.write_text("<<<<<<< HEAD")
    assert "is damaged" in check.outcome()["error"]


def test_another_library_is_named_and_another_build_is_the_same(judged, monkeypatch, tmp_path):
    version = keys.version("torch")
    for name, number in [("torch", f"{version}+cpu"), ("numpy", "99")]:
        (folder := tmp_path / f"site/{name}-1.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {number}\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    keys.version.cache_clear()
    try:
        outcome = check.outcome()
    finally:
        keys.version.cache_clear()
    assert outcome["status"] == 0 and list(outcome["other_libraries"]) == ["numpy"]
