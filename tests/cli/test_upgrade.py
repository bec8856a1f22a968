"""`quantmill upgrade` on the parameters. tests/compat has what it does to a release's artifacts."""

import re
import shutil
from pathlib import Path

import pytest
import yaml
from tiny import ROOT

from quantmill import cli
from stages.core import params
from stages.core.pipeline.settings import Params

COMPAT = ROOT / "tests/compat"
FIRST = (COMPAT / "format_1/params.yaml").read_text()
SECOND = (COMPAT / "format_2/params.yaml").read_text()
THIRD = (COMPAT / "format_2/params_with_gguf_types.yaml").read_text()
NEW = (ROOT / "params.yaml").read_text()
QAT = {"max_kl": 0.16, "max_worst_kl": "0.50", "min_top1": 0.815, "min_similarity": "0.70"}
FILE = Path("params.yaml")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(text, **values):
    """Sets the first parameter of each name."""
    for name, value in values.items():
        text, count = re.subn(rf"(?m)^(  {name}:) .*?(?=  #|$)", rf"\1 {value}", text, count=1)
        assert count == 1
    return text


def upgraded(text):
    FILE.write_text(text)
    cli.main(["upgrade"])
    once = FILE.read_text()
    cli.main(["upgrade"])
    assert FILE.read_text() == once
    assert isinstance(yaml.safe_load(once)["export"]["formats"], list)  # as DVC needs it
    return params.load()


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("", ""),
        (FIRST, ""),
        (FIRST + "export:\n", ""),
        (SECOND, ""),
        (re.sub(r"  formats:.*\n", "", SECOND), ""),
        (edited(SECOND, formats="null"), ""),
        (edited(SECOND, formats="gguf"), "gguf"),
        (edited(SECOND, formats="[gguf, gguf]"), "gguf"),
        (edited(SECOND, formats="compressed-tensors, gguf"), "compressed-tensors gguf"),
        (edited(THIRD, types="[Q8_0]"), ""),
        (edited(THIRD, formats="[gguf]", size_mb=90), "gguf"),
        (edited(THIRD, formats="[gguf]", types="[q4_k, Q4_K_M]"), "gguf"),
        (edited(THIRD, formats="gguf", types=95), "gguf-95"),
        (edited(THIRD, formats="[gguf]", types="F16 q5_k"), "gguf-F16 gguf-Q5_K_M"),
        (
            edited(THIRD, formats="[gguf, gguf-codes]", types="[Q4_K_M, 95.0, 95, 80.5]"),
            "gguf-Q4_K_M gguf-95 gguf-80.5 gguf-codes",
        ),
        ('{"gguf": {"types": ["Q8_0"]}, "export": {"formats": ["gguf"]}}', "gguf-Q8_0"),
    ],
    ids=lambda value: value if len(value) < 40 else "file",
)
def test_an_old_file_gives_the_same_exports(text, others):
    assert upgraded(text).export.formats == ("openvino", *others.split())


@pytest.mark.parametrize(
    "text", [NEW, edited(NEW, formats="[gguf]", batch_size=64), "export: {formats: [gguf-95]}"]
)
def test_a_new_file_is_left_as_it_is(text, capsys):
    upgraded(text)
    assert FILE.read_text() == text and "up to date" in capsys.readouterr().out


def test_a_new_file_with_no_list_gets_one():
    assert upgraded(edited(NEW, formats="gguf")).export.formats == ("gguf",)
    assert upgraded(edited(NEW, formats="[]")).export.formats == ("openvino",)


def test_openvino_stays_out_once_it_is_taken_out():
    upgraded(edited(SECOND, formats="[gguf]"))
    assert upgraded(edited(FILE.read_text(), formats="[gguf]")).export.formats == ("gguf",)


def test_the_users_comments_are_kept():
    text = "# a\nexport:\n  formats:  # b\n  - gguf  # c\n  - gguf-codes  # d\n\n# e\ngguf:  # f\n"
    text += "  types:\n  - F16  # g\n  - 95\n\n# h\nlr: 5e-4  # i\n"
    assert upgraded(text).export.formats == ("openvino", "gguf-F16", "gguf-95", "gguf-codes")
    assert re.findall(r"# (\w)", FILE.read_text()) == list("abcdefghi")
    upgraded(THIRD)
    gone = set(re.findall(r"# .*", THIRD)) - set(re.findall(r"# .*", FILE.read_text()))
    assert len(gone) == 3 and all(re.search("gguf|llama.cpp", comment) for comment in gone)


def test_only_the_batch_sizes_that_were_the_defaults_follow_the_new_ones(capsys):
    assert upgraded(THIRD) == Params()
    assert "wwb.batch_size: 50 -> auto" in capsys.readouterr().out
    assert upgraded(edited(THIRD, batch_size=16)).data.batch_size == 16


def test_a_presets_limits_become_its_name_and_the_next_preset_takes_that_back():
    assert upgraded(edited(THIRD, **QAT)).gates == Params(gates={"preset": "qat"}).gates
    record = "# Set by the preset qat: compress.init " + " ".join(f"gates.{name}" for name in QAT)
    gates = upgraded(f"{record}\n{edited(THIRD, **QAT | {'max_kl': 0.12}, init='awq')}").gates
    assert (gates.preset, gates.max_kl, gates.min_top1) == ("qat", 0.12, "auto")
    shutil.copytree(ROOT / "presets", "presets")
    cli.main(["use", "gpu"])
    assert (params.load().gates.preset, params.load().compress.init) == ("auto", "gptq")


def test_gates_that_the_user_has_switched_off_stay_off():
    text = edited(THIRD, max_worst_kl="null", min_similarity="null")
    gates = upgraded(text).gates
    assert (gates.preset, gates.max_worst_kl, gates.min_similarity) == ("auto", None, None)
    record = "# Set by the preset benchmark: gates.max_worst_kl gates.min_similarity\n"
    assert upgraded(record + text).gates == Params(gates={"preset": "benchmark"}).gates


@pytest.mark.parametrize(("entry", "absorb"), [("gguf", "reround"), ("gguf-codes", "quantizer")])
def test_learning_through_the_quantizers_stays_where_every_entry_can(entry, absorb, capsys):
    p = upgraded(edited(THIRD, formats=entry, objective="sft", absorb="quantizer"))
    assert (p.finetune.absorb, p.export.formats) == (absorb, ("openvino", entry))
    assert ("quantizer -> reround" in capsys.readouterr().out) == (absorb == "reround")


def test_values_that_had_no_effect_and_are_now_refused_are_reset(capsys):
    assert upgraded(edited(SECOND, objective="sft", model="bigger")).teacher.model is None
    gates = upgraded(edited(THIRD, min_exact_match=0.9, min_gain_kept=0.5, max_kl=0.05)).gates
    assert (gates.min_exact_match, gates.min_gain_kept, gates.max_kl) == ("auto", "auto", 0.05)
    printed = capsys.readouterr().out
    assert "teacher.model: bigger -> null" in printed and "min_exact_match: 0.9 -> auto" in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (edited(THIRD, formats="[gguf]", types="[Q9]"), "gguf.types has Q9"),
        (edited(THIRD, formats="[onnx]"), "onnx is no format"),
        (edited(THIRD, min_similarity=7), "gates.min_similarity is"),
        ("export: 3", "must hold `key: value` lines"),
        ("lr: [", "not valid YAML"),
    ],
    ids=lambda value: value if len(value) < 40 else "file",
)
def test_a_file_that_cannot_work_is_refused_and_unchanged(text, message):
    with pytest.raises(SystemExit, match=message):
        upgraded(text)
    assert FILE.read_text() == text


def test_the_embedding_pipelines_file_is_left_as_it_is():
    shutil.copy(ROOT / "embed/params.yaml", FILE)
    cli.main(["upgrade"])
    assert FILE.read_bytes() == (ROOT / "embed/params.yaml").read_bytes()


def test_a_folder_that_still_has_the_old_stages_is_told_so(capsys):
    shutil.copy(ROOT / "dvc.yaml", ".")
    upgraded(THIRD)
    assert "CHANGELOG.md" not in capsys.readouterr().out
    Path("dvc.yaml").write_text("stages: {export_tuned: {cmd: python -m stages.export_tuned}}")
    upgraded(THIRD)
    assert "CHANGELOG.md" in capsys.readouterr().out
