"""The command line."""

import argparse
import sys
from pathlib import Path

from quantmill import presets


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="quantmill", description="Sets up the pipeline. `dvc repro` runs it."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    use = commands.add_parser("use", help="merge a preset into params.yaml")
    use.add_argument("preset", help="the name of a file in presets/, such as gpu")
    preset = parser.parse_args(arguments).preset
    try:
        changes = presets.use(Path(), preset)
    except presets.PresetError as error:
        sys.exit(f"error: {error}")
    print("\n".join(changes) or f"params.yaml already has the values of {preset}")
