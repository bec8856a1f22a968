"""Puts the repository's own pipeline files into the wheel, as the template of `quantmill init`."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class TemplateHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # It reads them from the checkout.
            return
        root = Path(self.root)
        template = runpy.run_path(str(root / "quantmill/template.py"))
        for recipe in template["RECIPES"]:
            for file in template["files"](recipe, root).values():
                inside = f"quantmill/{template['FOLDER']}/{file.relative_to(root).as_posix()}"
                build_data["force_include"][str(file)] = inside
