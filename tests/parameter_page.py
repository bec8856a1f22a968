"""Writes docs/parameters.md from the schemas, params.yaml's comments and the stages' keys."""

import re
from pathlib import Path

import yaml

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


def _rows(recipe, p):
    folder, described = ROOT / recipe, p.model_json_schema()
    stages = yaml.safe_load((folder / "dvc.yaml").read_text("utf-8"))["stages"]
    del stages["resolve"]
    read = {name: keys.parameters(f"{recipe}.{name}".lstrip("."), p) for name in stages}
    section = None
    for line in (folder / "params.yaml").read_text("utf-8").splitlines():
        if opened := re.fullmatch(r"(\w+):(  # .*)?", line):
            section = opened[1]
        elif line:
            indent, key, value, meaning = re.fullmatch(r"( *)(\w+): (.+?)  # (.+)", line).groups()
            name, owner = key, described
            if indent:
                name = f"{section}.{key}"
                owner = described["$defs"][described["properties"][section]["$ref"].split("/")[-1]]
            users = [stage for stage, names in read.items() if name in names]
            cells = [f"`{name}`", f"`{value}`", _takes(owner["properties"][key])]
            if cells[-1] == "list":  # One name stands for a list of one.
                cells[-1] = "text or list"
            if _PINNED.fullmatch(name):
                users = ["resolve", *users]
            cells += [meaning.replace("<", r"\<"), ", ".join(users) or "none"]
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
