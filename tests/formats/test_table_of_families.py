"""The manual's table of families against formats says what `preflight` accepts."""

import re

import families
import pytest
import tiny
import transformers

from stages.core.errors import UserError
from stages.core.formats import settings as formats
from stages.core.formats.gguf import families as in_gguf
from stages.core.formats.gguf.towers import TOWERS
from stages.core.model import loading

_TABLE = re.search(
    r"\| Family \| `model_type`.*?\n\n", (tiny.ROOT / "docs/models.md").read_text(), re.S
)
HEADINGS, _, *_ROWS = (
    [cell.strip() for cell in line.split("|")[1:-1]] for line in _TABLE[0].strip().splitlines()
)
ROWS = {kind: row for row in _ROWS for kind in re.findall(r"`(\w+)`", row[1])}
_AS_PUBLISHED = {"qwen3_moe": {"norm_topk_prob": True}, "smollm3": {"num_hidden_layers": 4}}


def config_of(kind):
    if kind in families.MULTIMODAL:
        text, vision = families.MULTIMODAL[kind]
        return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    known = dict(families.TEXT.values())
    known |= {f"{name}_text": families.MULTIMODAL[name][0] for name in ("gemma3", "gemma4")}
    settings = known.get(kind) or tiny.COMMON | tiny.ARCHITECTURES.get(
        kind, tiny.ARCHITECTURES["llama"]
    )
    return transformers.AutoConfig.for_model(kind, **settings | _AS_PUBLISHED.get(kind, {}))


def verdict(name, checkpoint):
    entry = formats.parse(name)
    try:
        entry.limits.require_family(entry, checkpoint)
    except UserError as refusal:
        return "With Transformers 5.0" if "transformers==5.0" in str(refusal) else "No"
    return "Yes"


@pytest.mark.parametrize("kind", ROWS)
def test_a_row_says_which_formats_take_the_family(tmp_path, kind):
    (config := config_of(kind)).save_pretrained(tmp_path)
    cells = dict(zip(HEADINGS, ROWS[kind], strict=True))
    stated = {
        name: "No" if f"not `{name}`" in cell else cell.partition(", but")[0]
        for heading, cell in list(cells.items())[2:]
        for name in re.findall(r"`([\w-]+)`", heading)
    }
    assert {name: verdict(name, tmp_path) for name in stated} == stated
    sees = "Yes" if kind in TOWERS else "No"
    assert cells["Images in llama.cpp"] == (sees if loading.is_multimodal(config) else "")
    family = in_gguf.FAMILIES.get(config.get_text_config().model_type)
    assert ("llama.cpp" in cells["Its draft head goes to"]) == bool(family and family.drafts)


def test_every_family_of_gguf_has_a_row():
    texts = {config_of(kind).get_text_config().model_type for kind in ROWS}
    assert texts >= in_gguf.FAMILIES.keys() and ROWS.keys() >= TOWERS.keys()
