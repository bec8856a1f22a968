import itertools
import re
import shutil
from pathlib import Path

import pytest
from tiny import ROOT

from quantmill import cli
from stages.core import params
from stages.core.runner.settings import Params

PRESETS = ["benchmark", "chat", "cpu", "distill", "gpu", "npu", "qat", "quick", "spinquant"]
RECIPES = [name for name in PRESETS if name not in ("npu", "quick")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "presets", tmp_path / "presets")
    shutil.copy(ROOT / "params.yaml", tmp_path)
    monkeypatch.chdir(tmp_path)
    cli.main(["use", "cpu"])


def use(*names):
    for name in names:
        cli.main(["use", name])
    return params.load()


def test_cpu_restores_every_shipped_value():
    before = Path("params.yaml").read_text()
    assert use("gpu", "npu", "cpu") == Params()
    assert "Set by" not in Path("params.yaml").read_text() + before


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_holds_only_what_it_changes(name, capsys):
    use(name)
    written = re.findall(r"(?m)^ *\w+: +[^ #]", Path(f"presets/{name}.yaml").read_text())
    assert capsys.readouterr().out.count(" -> ") == len(written)


@pytest.mark.parametrize("name", PRESETS)
def test_no_shipped_preset_replaces_the_users_model_or_data(name):
    # This model is also that of two presets, and these values come from a preset of the user's.
    model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    Path("presets/mine.yaml").write_text(f"model: {model}\ndata: {{source: rows.csv}}")
    for p in (use("mine", name), use("chat", name)):
        assert (p.model, p.teacher.model, p.data.source) == (model, None, "rows.csv")
        assert (p.data.config, p.data.format, p.data.column) == (None, "auto", "text")


def test_npu_adds_to_what_is_there():
    p = use("chat", "npu")
    assert (p.finetune.objective, p.data.source) == ("sft", "nvidia/Daring-Anteater")
    assert (p.export.device, p.compress.mode) == ("npu", "int4_sym")


@pytest.mark.parametrize("own", ["finetune: {objective: sft}", "teacher: {model: bigger}"])
def test_limits_on_a_copy_are_not_set_on_a_run_that_learns_something_new(own):
    assert use("qat").gates != Params().gates
    Path("presets/mine.yaml").write_text(own)
    p = use("cpu", "mine", "qat")
    assert (p.compress.init, p.gates) == ("awq", Params().gates)


def test_a_preset_adds_the_parameters_that_an_older_file_lacks(capsys):
    expected = use("gpu")
    use("cpu")
    file = Path("params.yaml")
    file.write_text(re.sub(r"  (frozen_share|prose_share):.*\n", "", file.read_text()))
    assert params.load().data.prose_share == 0.25
    assert use("gpu").finetune == expected.finetune
    assert "finetune.frozen_share: (unset) -> 0.5" in capsys.readouterr().out
    assert use("cpu", "gpu") == expected


@pytest.mark.parametrize(("earlier", "later"), list(itertools.permutations(RECIPES, 2)))
def test_no_value_is_left_over_from_an_earlier_preset(earlier, later):
    assert use(earlier, later) == use("cpu", later)


def test_comments_are_kept_and_changes_are_printed(capsys):
    def comments():
        return re.findall(r" # .*", Path("params.yaml").read_text())

    before = comments()
    gpu = use("gpu")
    assert comments() == before
    assert "compress.lora_rank: 64 -> 256" in capsys.readouterr().out
    assert (gpu.data.samples, gpu.data.seqlen, gpu.finetune.batch_size) == (1024, 1024, 32)
    use("gpu")
    assert "already" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_from_windows_becomes_utf8(encoding):
    file = Path("params.yaml")
    text = file.read_text() + "# café\n"
    file.write_bytes(text.encode(encoding))
    use("cpu")
    assert file.read_bytes() == text.encode()


def test_benchmark_keeps_to_its_protocol():
    p = use("benchmark")
    assert p.data.samples <= 256 and p.data.seqlen == 128
    assert p.finetune.batch_size * p.data.seqlen == 1024
    assert p.finetune.epochs * p.data.samples / p.finetune.batch_size <= 64
    assert (p.compress.mode, p.compress.group_size, p.rotate.method) == ("int4_asym", 64, "none")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Choose from: benchmark"),
        ("seed: 4\nfinetune: {epoch: 2}", "finetune.epoch, which is no parameter"),
        ("data: 3", "a section"),
        ("lr: [", "not valid YAML"),
    ],
)
def test_a_bad_preset_changes_nothing(content, message):
    before = Path("params.yaml").read_bytes()
    if content:
        Path("presets/mine.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        use("mine")
    assert Path("params.yaml").read_bytes() == before


def test_chat_options_are_one_value_with_its_own_types():
    Path("presets/mine.yaml").write_text("chat: {options: {enable_thinking: false, n: 2, a: '2'}}")
    assert use("mine").chat.options == {"enable_thinking": False, "n": 2, "a": "2"}
    assert use("cpu").chat.options == {}
