"""`quantmill init`, and the wheel that carries its template."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from tiny import ROOT

from quantmill import cli, template


@pytest.fixture(autouse=True)
def no_identity(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in [name for name in os.environ if name.startswith(("GIT_AUTHOR", "GIT_COMMITTER"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


def git(command, folder="."):
    return subprocess.check_output(["git", *command.split()], cwd=folder, text=True)


def contents(folder):
    files = (f for f in Path(folder).rglob("*") if f.is_file() and ".git" not in f.parts)
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.mark.parametrize("recipe", template.RECIPES)
def test_a_new_folder_has_all_that_its_stages_need_and_is_committed(recipe, capsys):
    cli.main(["init", "my runs/é", "--recipe", recipe])
    folder = Path("my runs/é")
    stages = yaml.safe_load((folder / "dvc.yaml").read_text())["stages"].values()
    code = {s.get("do", s)["cmd"].split()[2].replace(".", "/") + ".py" for s in stages}
    shared = [*ROOT.glob("stages/core/**/*.py"), *ROOT.glob("stages/core/templates/*")]
    code |= {file.relative_to(ROOT).as_posix() for file in shared}
    assert code <= set(git("ls-files", folder).split())
    assert git("status --porcelain", folder) == "" and git("rev-list --count HEAD", folder) == "1\n"
    assert "git config --global user.name" in capsys.readouterr().out
    assert "user" not in (folder / ".git/config").read_text()

    cli.main(["init", str(folder), "--recipe", recipe])
    assert git("rev-list --count HEAD", folder) == "1\n"


def test_a_users_files_and_staged_work_are_left_alone(capsys):
    git("init")
    git("config user.name Test")
    git("config user.email test@example.com")
    mine = {"params.yaml": "lr: 1", ".gitignore": "data/\n", "notes.txt": "mine"}
    for name, text in mine.items():
        Path(name).write_text(text)
    Path("revisions.yaml").symlink_to("elsewhere")
    git("add notes.txt")
    cli.main(["init", "."])
    assert {name: Path(name).read_text() for name in mine} == mine and not Path(
        "elsewhere"
    ).exists()
    assert "kept your .gitignore; add these lines to it: /.venv/ /out/" in capsys.readouterr().out
    committed = git("ls-tree -r --name-only HEAD").split()
    assert "data/eval_prompts.txt" in committed and not mine.keys() & set(committed)
    assert git("log --format=%an") == "Test\n" and "A  notes.txt" in git("status --porcelain")


@pytest.mark.parametrize(
    ("name", "message"),
    [("dvc.yaml", "another pipeline"), ("stages", "not a folder"), ("data", "not a folder")],
)
def test_a_folder_that_cannot_take_the_pipeline_is_not_touched(name, message):
    Path(name).write_text("mine")
    with pytest.raises(SystemExit, match=message):
        cli.main(["init", "."])
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize(("flag", "shown"), [("--help", "init"), ("--version", "quantmill 0.")])
def test_help_and_version_import_no_torch(flag, shown):
    command = [
        sys.executable,
        "-X",
        "importtime",
        Path(sys.executable).with_name("quantmill"),
        flag,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert shown in done.stdout and "quantmill.cli" in done.stderr and "torch" not in done.stderr


def test_the_wheel_holds_one_package_that_writes_the_repositorys_own_files():
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(Path.cwd()), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    assert [path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"] == [
        "quantmill"
    ]
    for recipe in template.RECIPES:
        script = "from quantmill import cli; assert 'site/' in cli.__file__; cli.main()"
        command = [sys.executable, "-c", script, "init", recipe, "--recipe", recipe]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, check=True)
        assert contents(recipe) == {n: f.read_bytes() for n, f in template.files(recipe).items()}
