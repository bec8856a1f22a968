"""The command line."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from quantmill import folders, presets, template


def main(arguments: list[str] | None = None) -> None:
    given = _parser().parse_args(arguments)
    try:
        if given.command == "init":
            for line in folders.init(given.folder.expanduser(), given.recipe):
                print(line)
        else:
            changes = presets.use(Path(), given.preset)
            print("\n".join(changes) or f"params.yaml already has the values of {given.preset}")
    except (folders.FolderError, presets.PresetError) as error:
        sys.exit(f"error: {error}")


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
    use = commands.add_parser("use", help="merge a preset into params.yaml")
    use.add_argument("preset", help="the name of a file in presets/, such as gpu")
    return parser
