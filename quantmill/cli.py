"""The command line."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from quantmill import folders, params_file, presets, template, upgrade


def main(arguments: list[str] | None = None) -> None:
    given = parser().parse_args(arguments)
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
        elif given.command == "replay":
            sys.exit(_in_the_pipeline("pipeline.replay", [json.dumps(vars(given))]))
        else:
            changes = presets.use(Path(), given.preset)
            print("\n".join(changes) or f"params.yaml already has the values of {given.preset}")
    except (folders.FolderError, params_file.ParamsError) as error:
        sys.exit(f"error: {error}")


def _in_the_pipeline(module: str, options: list[str]) -> int:
    """Runs a module of the folder's own pipeline code, or of this package's if it has none."""
    root = Path() if Path("stages/core").is_dir() else template.source()
    if not (root / f"stages/core/{module.replace('.', '/')}.py").is_file():
        print(
            "error: this folder's stages are from a release without that command. "
            "Upgrade them as Quantmill's changelog says.",
            file=sys.stderr,
        )
        return 2
    command = [sys.executable, "-P", "-m", f"stages.core.{module}", *options]
    search_path = os.pathsep.join(filter(None, [str(root.resolve()), os.getenv("PYTHONPATH")]))
    return subprocess.call(command, env=os.environ | {"PYTHONPATH": search_path})


def parser() -> argparse.ArgumentParser:
    """Returns the parser of every command."""
    main_parser = argparse.ArgumentParser(
        prog="quantmill", description="Sets up the pipeline. `dvc repro` runs it."
    )
    main_parser.add_argument(
        "--version", action="version", version=f"quantmill {version('quantmill')}"
    )
    commands = main_parser.add_subparsers(dest="command", required=True)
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
    replay = commands.add_parser(
        "replay",
        help="send the held-out rows to your own server, and score its replies",
        epilog="An API key is read from QUANTMILL_API_KEY. The exit code is 0 if the server scores "
        "as the export did, 1 if it scores less, and 2 if that cannot be told.",
    )
    _add_replay_options(replay)
    for command in (check, compare, replay):
        command.add_argument(
            "--json", action="store_true", help="print the same as JSON, for a program"
        )
    return main_parser


def _add_replay_options(replay: argparse.ArgumentParser) -> None:
    replay.add_argument("url", metavar="URL", help="such as http://localhost:8080")
    replay.add_argument(
        "--model", metavar="NAME", help="the server's name for it, if it has several"
    )
    replay.add_argument(
        "--format",
        metavar="ENTRY",
        help="the entry of export.formats to compare with; by default, the one for that server",
    )
    for name, kind, low, high, default, metavar, meaning in [
        (
            "max-drop",
            float,
            0,
            1,
            None,
            "SCORE",
            "the loss that still passes; by default 2 rows, kept within 0.02 and 0.1",
        ),
        ("concurrency", int, 1, 100, 4, "N", "requests at once; by default 4"),
        ("timeout", float, 0.001, 86400, 600, "SECONDS", "for each reply; by default 600"),
        ("wait", float, 0, 86400, 0, "SECONDS", "for a server that is still starting"),
    ]:
        checked = _between(kind, low, high)
        replay.add_argument(
            f"--{name}", type=checked, default=default, metavar=metavar, help=meaning
        )


def _between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"use a number from {low} to {high}")
        return value

    return number
