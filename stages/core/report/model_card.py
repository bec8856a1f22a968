"""The model card of a deliverable: where it comes from, how it was made, and how good it is."""

import io
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from ruamel.yaml import YAML

from stages.core import paths
from stages.core.pipeline import artifacts, keys, pins, provenance
from stages.core.pipeline.sections import Section
from stages.core.report import pages

_TEXTS = ("chat.", "prompts.")  # parameters that name no file


def recipe(**parameters: Any) -> dict[str, Any]:
    """Returns those of these parameters and sections that can change a result, fit to publish."""
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, Section):
            flat |= {f"{name}.{key}": inner for key, inner in value.result_values().items()}
        else:
            flat[name] = value
    return {k: v if k.startswith(_TEXTS) else paths.shareable(v) for k, v in flat.items()}


def making(stages: list[str], p: Section, device: str | None = None) -> dict[str, Any]:
    """Returns what it takes to make a model again, whose weights these stages have touched."""
    used = (pair for stage in stages for pair in keys.of(stage, p)["libraries"].items())
    libraries = {name.replace("_", "-"): version for name, version in used}
    return {
        "version": provenance.VERSION,
        "libraries": dict(sorted(libraries.items())),
        "device": device,
        "defaults": recipe(**dict(type(p)())),
    }


def write(
    folder: Path,
    template: Path,
    base: pins.Pin,
    notices: Path,
    recipe: dict[str, Any],
    made: dict[str, Any],
    runtime: str = "OpenVINO",
    **values: Any,
) -> dict[str, Any]:
    """Writes README.md and copies the base model's licence files. Returns what is known of it.

    `notices` holds those files and the base model's card, and `made` is what `making` gave.
    """
    files = sorted(file for file in notices.iterdir() if file.name != artifacts.MANIFEST)
    copied = [file for file in files if pins.LICENCE.fullmatch(file.name)]
    terms = _terms(next((file for file in files if file not in copied), None))
    for file in copied:
        shutil.copyfile(file, folder / file.name)
    named = terms.get("license_name") or terms.get("license")
    known = {
        "name": _public(base),
        "on_hub": base.kind == "hub",
        "revision": base.version,
        "merged_into": base.base and {"name": _public(base.base), "revision": base.base.version},
        "licence": ", ".join(map(str, named)) if isinstance(named, list) else named and str(named),
        "notices": [file.name for file in copied],
    }
    changed = {name: value for name, value in recipe.items() if value != made["defaults"].get(name)}
    YAML().dump(changed, listing := io.StringIO())
    front: dict[str, Any] = terms | ({"base_model": base.name} if base.kind == "hub" else {})
    pages.write(
        folder / "README.md",
        template,
        front=ModelCardData(**front, tags=[runtime.split()[-1].lower(), "quantmill"]).to_yaml(),
        base=known,
        runtime=runtime,
        recipe=recipe,
        made=made,
        listing=listing.getvalue().strip() if changed else "",
        **values,
    )
    return known


def _public(pin: pins.Pin) -> str:
    return pin.name if pin.kind == "hub" else Path(pin.name).name


def _terms(card: Path | None) -> dict[str, Any]:
    """Returns the licence's entries in a model card's front matter."""
    text = card.read_text("utf-8-sig", "replace") if card else ""
    try:
        front = ModelCard(text, ignore_metadata_errors=True).data.to_dict()
    except Exception:  # A card's front matter is free YAML, and its reader has its own errors.
        return {}
    return {
        key: front[key] for key in ("license", "license_name", "license_link") if front.get(key)
    }
