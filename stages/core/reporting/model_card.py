"""The model card of a deliverable: where it comes from, how it was made, and how good it is."""

import os
import shutil
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from stages.core import paths
from stages.core.base import pins
from stages.core.base.settings import Section
from stages.core.reporting import pages

_NOTICES = ("license", "licence", "notice")
_TEXTS = ("chat.", "prompts.")  # parameters that name no file


def recipe(**parameters: Any) -> dict[str, Any]:
    """Returns the parameters that can change a result, by their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, Section):
            flat |= {f"{name}.{key}": one for key, one in value.result_values().items()}
        else:
            flat[name] = value
    return flat


def shareable(value: Any) -> Any:
    """Returns `value` with each path of this machine cut down to its last part."""
    if isinstance(value, dict):
        return {key: shareable(one) for key, one in value.items()}
    if isinstance(value, list):
        return [shareable(one) for one in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    places = Path(value), paths.workspace() / value
    # Unlike Path's own, this `exists` takes text that is too long to be a name.
    local = value.startswith(("/", "~", "./", "../")) or any(map(os.path.exists, places))
    return Path(value).name if local else value


def write(
    folder: Path, template: Path, base: pins.Pin, recipe: dict[str, Any], **values: Any
) -> dict[str, Any]:
    """Writes README.md and copies the base model's licence files. Returns what is known of it."""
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
    shared = {k: v if k.startswith(_TEXTS) else shareable(v) for k, v in recipe.items()}
    front: dict[str, Any] = terms | ({"base_model": base.name} if base.kind == "hub" else {})
    pages.write(
        folder / "README.md",
        template,
        front=ModelCardData(**front, tags=["openvino", "quantmill"]).to_yaml(),
        base=known | {"name": base.name if base.kind == "hub" else Path(base.name).name},
        recipe=recipe,
        listing=yaml.safe_dump(shared, sort_keys=False, allow_unicode=True).strip(),
        **values,
    )
    return known


def _terms(card: Path | None) -> dict[str, Any]:
    """Returns the licence's entries in a model card's front matter."""
    text = card.read_text("utf-8-sig", "replace") if card else ""
    try:
        front = ModelCard(text, ignore_metadata_errors=True).data.to_dict()
    except (yaml.YAMLError, ValueError, TypeError):
        return {}
    return {
        key: front[key] for key in ("license", "license_name", "license_link") if front.get(key)
    }
