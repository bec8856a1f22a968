"""Writes both params.yaml and docs/parameters.md from the schemas and the stages' declarations."""

import json
import re
from pathlib import Path

import yaml

from stages.core import params
from stages.core.base.settings import Section
from stages.core.embedding import settings as embedding
from stages.core.runner import keys, settings

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/parameters.md"
_OPENING = """# Parameters

Set them in `params.yaml`, or for one experiment with `dvc exp run -S NAME=VALUE`. A change reruns
the stages beside it, and those after them whose inputs then differ. `resolve` checks them all.
Those with `none` change no result, and rerun nothing. This page is [generated](development.md).
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_PINNED = re.compile(r".*model|.*\.prompts|data\.source|evaluate\.(pairs|triplets|retrieval)")
_TYPES = {"string": "text", "boolean": "true, false", "array": "list", "null": "empty"}


def text():
    recipes = [("Language models", "", settings), ("Embeddings", "embed", embedding)]
    lines = [_OPENING]
    for title, folder, module in recipes:
        lines += [f"## {title}", "", "| Parameter | Shipped | Takes | Meaning | Stages |"]
        lines += ["|---|---|---|---|---|", *_rows(folder, module.Params()), ""]
    return "\n".join(lines)


def params_yaml(p):
    lines = []
    for name, field in type(p).model_fields.items():
        comment = f"  # {field.description}" if field.description else ""
        if isinstance(value := getattr(p, name), Section):
            lines += ["", f"{name}:{comment}", *(f"  {x}" for x in params_yaml(value).splitlines())]
        else:
            lines.append(f"{name}: {_spelt(value)}{comment}")
    return "\n".join(lines) + "\n"


def _spelt(value):
    if isinstance(value, tuple) and len(value) == 1 and "/" in value[0]:
        value = value[0]  # One name stands for a list of one.
    if isinstance(value, float) and 0 < value < 0.01:
        return f"{value:.1e}".replace("e-0", "e-")
    if isinstance(value, str) and "\n" in value:
        return json.dumps(value)
    return yaml.safe_dump([value], default_flow_style=True, width=999).strip()[1:-1]


def _rows(recipe, p):
    stages = yaml.safe_load((ROOT / recipe / "dvc.yaml").read_text("utf-8"))["stages"]
    del stages["resolve"]
    read = {name: keys.parameters(f"{recipe}.{name}".lstrip("."), p) for name in stages}
    for name in params.names(type(p)):
        section, _, key = name.rpartition(".")
        owner = getattr(p, section) if section else p
        described = owner.model_json_schema()["properties"][key]
        users = [stage for stage, names in read.items() if name in names]
        cells = [f"`{name}`", f"`{_spelt(getattr(owner, key))}`", _takes(described)]
        if cells[-1] == "list":
            cells[-1] = "text or list"
        if _PINNED.fullmatch(name):
            users = ["resolve", *users]
        cells += [described["description"].replace("<", r"\<"), ", ".join(users) or "none"]
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _takes(field):
    if "anyOf" in field:
        return " or ".join(map(_takes, field["anyOf"]))
    if "enum" in field or "const" in field:
        return ", ".join(map(str, field.get("enum") or [field["const"]]))
    bounds = " and ".join(f"{s} {field[key]:.10g}" for key, s in _BOUNDS.items() if key in field)
    return f"{_TYPES.get(field['type'], field['type'])} {bounds}".strip()


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
    (ROOT / "params.yaml").write_text(params_yaml(settings.Params()), "utf-8")
    (ROOT / "embed/params.yaml").write_text(params_yaml(embedding.Params()), "utf-8")
