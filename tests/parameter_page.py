"""Writes both params.yaml and docs/parameters.md from the schemas."""

import json
from pathlib import Path

import yaml

from stages.core import params
from stages.core.embedding import settings as embedding
from stages.core.pipeline import settings
from stages.core.pipeline.sections import Section

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/parameters.md"
_OPENING = """# Parameters

Set them in `params.yaml`, or with `dvc exp run -S NAME=VALUE`. Each stands here with its shipped
value. [The pipeline](pipeline.md#what-a-change-reruns) says what a change reruns.
"""


def text():
    language, embedded = _rows(settings.Params()), _rows(embedding.Params())
    own = [row for row in embedded if row not in language]
    shared = dict.fromkeys(row.split("`")[1].split(":")[0] for row in embedded if row in language)
    also = f"These are as above: {', '.join(f'`{name}`' for name in shared)}."
    lines = [_OPENING, "## Language models", "", *language, "", "## Embeddings", "", also, "", *own]
    return "\n".join(lines) + "\n"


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


def _rows(p):
    rows = []
    for name in params.names(type(p)):
        section, _, key = name.rpartition(".")
        owner = getattr(p, section) if section else p
        meaning = type(owner).model_fields[key].description.replace("<", r"\<").replace(" | ", ", ")
        rows.append(f"- `{name}: {_spelt(getattr(owner, key))}` ({meaning})")
    return rows


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
    (ROOT / "params.yaml").write_text(params_yaml(settings.Params()), "utf-8")
    (ROOT / "embed/params.yaml").write_text(params_yaml(embedding.Params()), "utf-8")
