"""The command line."""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from quantmill import folders, params_file, presets, template, upgrade


def main(arguments: list[str] | None = None) -> None:
    given = _parser().parse_args(arguments)
    try:
        if given.command == "init":
            for line in folders.init(given.folder.expanduser(), given.recipe):
                print(line)
        elif given.command == "upgrade":
            for line in upgrade.run(Path()):
                print(line)
        elif given.command == "estimate":
            if Path("dvc.yaml").is_file() and b"stages.embed." in Path("dvc.yaml").read_bytes():
                raise folders.FolderError(
                    "estimate covers the language-model pipeline alone. Run it in such a folder."
                )
            options = ["--json"] * given.json + [f"--gpus={given.gpus}"] * (given.gpus is not None)
            options += [f"--gpu-gb={given.gpu_gb}"] * (given.gpu_gb is not None)
            sys.exit(_in_the_pipeline("pipeline.estimate", options))
        elif given.command == "check":
            sys.exit(_in_the_pipeline("pipeline.check", ["--json"] * given.json))
        elif given.command == "compare":
            options = ["--json"] * given.json + ["--all-commits"] * given.all_commits
            options += [f"--num={given.num}"] * bool(given.num)
            sys.exit(_in_the_pipeline("report.comparison", options))
        else:
            changes = presets.use(Path(), given.preset)
            print("\n".join(changes) or f"params.yaml already has the values of {given.preset}")
    except (folders.FolderError, params_file.ParamsError) as error:
        sys.exit(f"error: {error}")


def _in_the_pipeline(module: str, options: list[str]) -> int:
    """Runs a module of the folder's own pipeline code, or of this package's if it has none."""
    root = Path() if Path("stages/core").is_dir() else template.source()
    command = [sys.executable, "-P", "-m", f"stages.core.{module}", *options]
    search_path = os.pathsep.join(filter(None, [str(root.resolve()), os.getenv("PYTHONPATH")]))
    return subprocess.call(command, env=os.environ | {"PYTHONPATH": search_path})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantmill", description="Sets up the pipeline. `dvc repro` runs it."
    )
    parser.add_argument("--version", action="version", version=f"quantmill {version('quantmill')}")
    commands = parser.add_subparsers(dest="command", required=True)
    init = commands.add_parser("init", help="write a pipeline folder, with git and DVC set up")
    init.add_argument("folder", type=Path, metavar="DIR", help="no file in it is overwritten")
    init.add_argument(
        "--recipe",
        choices=template.RECIPES,
        default="llm",
        help="llm: a faithful 4-bit language model (the default); embed: a retriever",
    )
    commands.add_parser("upgrade", help="adapt the params.yaml and out/ of an earlier release")
    use = commands.add_parser("use", help="merge a preset into params.yaml")
    use.add_argument("preset", help="the name of a file in presets/, such as gpu")
    estimate = commands.add_parser(
        "estimate", help="print whether a run fits, and its disk and time"
    )
    estimate.add_argument(
        "--gpus",
        type=int,
        choices=range(1025),
        metavar="N",
        help="for N GPUs, or 0 for a CPU, in place of this machine",
    )
    estimate.add_argument("--gpu-gb", type=float, metavar="GB", help="for GPUs with this memory")
    estimate.add_argument("--json", action="store_true", help="print bytes and seconds, as JSON")
    check = commands.add_parser("check", help="print the gates; exit with 1 if one fails")
    compare = commands.add_parser("compare", help="list the experiments, the best first")
    compare.add_argument("-n", "--num", type=int, metavar="N", help="those of the last N commits")
    compare.add_argument("-A", "--all-commits", action="store_true", help="those of every commit")
    for command in (check, compare):
        command.add_argument(
            "--json", action="store_true", help="print the same as JSON, for a program"
        )
    return parser
