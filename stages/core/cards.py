"""The model card of a deliverable: where it comes from, how it was made, and how good it is."""

import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from stages.core import pages, pins
from stages.core.schema import Section

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_NOTICES = ("license", "licence", "notice")


def recipe(**parameters: Any) -> dict[str, Any]:
    """By their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, Section):
            flat |= {f"{name}.{key}": one for key, one in value.model_dump(mode="json").items()}
        else:
            flat[name] = value
    return flat


def write(
    folder: Path, template: Path, base: pins.Pin, recipe: dict[str, Any], **values: Any
) -> dict[str, Any]:
    """README.md, and the base model's licence files beside it. Returns what is known of that."""
    source = pins.notices(base)
    files = sorted(source.iterdir()) if source else []
    terms = _terms(next((file for file in files if file.name.lower() == "readme.md"), None))
    copied = [file for file in files if file.name.lower().startswith(_NOTICES) and file.is_file()]
    for file in copied:
        shutil.copyfile(file, folder / file.name)
    named = terms.get("license_name") or terms.get("license")
    known = {
        "name": base.name,
        "on_hub": base.kind == "hub",
        "revision": base.version,
        "licence": ", ".join(map(str, named)) if isinstance(named, list) else named and str(named),
        "notices": [file.name for file in copied],
    }
    front = terms | ({"base_model": base.name} if base.kind == "hub" else {})
    pages.write(
        folder / "README.md",
        template,
        front=yaml.safe_dump(front | {"tags": ["openvino", "quantmill"]}).strip(),
        base=known,
        recipe=recipe,
        listing=yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True).strip(),
        **values,
    )
    return known


def _terms(card: Path | None) -> dict[str, Any]:
    found = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card else None
    try:
        front = yaml.safe_load(found[1]) if found else None
    except yaml.YAMLError:
        return {}
    keys = ("license", "license_name", "license_link")
    return {key: front[key] for key in keys if isinstance(front, dict) and front.get(key)}
