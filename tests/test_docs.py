"""The manual against the code."""

import re

import parameter_page
import pytest
import yaml
from parameter_page import ROOT

from stages.core import params
from stages.core.embedding import settings as embedding
from stages.core.pipeline.settings import Params

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = {*params.names(Params), *params.names(embedding.Params)}


def test_the_page_of_parameters_is_current_and_whole():
    written = parameter_page.PAGE.read_text("utf-8")
    assert written == parameter_page.text(), "run `python -m tests.parameter_page`"
    assert set(re.findall(r"^- `([\w.]+):", written, re.MULTILINE)) == NAMES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_what_exists(page):
    text = page.read_text("utf-8")
    sections = "|".join({name.split(".")[0] for name in NAMES if "." in name})
    named = set(re.findall(rf"(?:`|-S '?)((?:{sections})\.\w+)[`=:]", text))
    assert {name for name in named - NAMES if not name.endswith((".py", ".json"))} == set()
    for file, anchor in re.findall(r"\]\((?!https:|\")([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(("folder", "page"), [(".", "pipeline"), ("embed", "embedding")])
def test_every_stage_and_preset_is_described(folder, page):
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    stages = yaml.safe_load((ROOT / folder / "dvc.yaml").read_text())["stages"]
    presets = [file.stem for file in (ROOT / folder / "presets").glob("*.yaml")]
    assert [name for name in [*stages, *presets] if not re.search(f"`{name}(@F)?`", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_stages_and_outputs_that_exist(page):
    files = (ROOT / folder / "dvc.yaml" for folder in (".", "embed"))
    declared, text = [file.read_text() for file in files], page.read_text("utf-8")
    stages = {name for content in declared for name in yaml.safe_load(content)["stages"]}
    commands = re.findall(r"dvc (?:repro|commit)((?: [\w-]+)+)", text)
    assert {w for words in commands for w in words.split() if w[0] != "-"} - stages == set()
    output = r"\b(?:out/\w+|metrics/\w+\.\w+)"
    known = {*re.findall(output, "".join(declared)), "out/checkpoints", "out/note"}
    assert set(re.findall(output, text)) - known == set()
