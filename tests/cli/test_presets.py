import itertools
import re
import shutil
from pathlib import Path

import pytest
from tiny import ROOT

from quantmill import cli
from stages.core import params
from stages.core.evaluation import gates
from stages.core.pipeline.settings import Params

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


def limits(p, **more):
    scores = {"kl": 0.1, "top1": 0.9, "worst_kl": 0.1, "kl_by_kind": {"chat": 0.1}, "loss": 1}
    scores |= {"similarity": 0.8, "runaway": 0.1, "prompts": 48, "test_sequences": 32}
    scores |= {"size_mb": 1, "original": {"loss": 1}, "tuning": {"kept_epoch": 1}}
    scores |= {"bits_per_weight": 4.3125}
    applied = gates.apply(p, p.export.entries()[0], scores | more)
    return {gate.name.removeprefix("gates."): gate.limit for gate in applied}


def test_a_preset_brings_its_limits_on_a_copy_and_leaves_the_users():
    looser = {"max_kl": 0.16, "max_worst_kl": 0.5, "min_top1": 0.815, "min_similarity": 0.7}
    assert looser.items() <= limits(use("qat")).items()
    assert limits(use("benchmark")) == {"max_kl": 0.1, "min_top1": 0.83}
    coarser = limits(use("benchmark", "npu"), bits_per_weight=4.03)  # whole rows
    assert coarser.keys() == {"max_kl", "min_top1"} and 0.1 < coarser["max_kl"] <= 0.2
    Path("presets/mine.yaml").write_text("gates: {max_worst_kl: 0.3}")
    assert limits(use("mine", "qat"))["max_worst_kl"] == 0.3


@pytest.mark.parametrize("name", ["qat", "benchmark", "gpu", "npu", "quick"])
def test_no_presets_limits_on_a_copy_outlast_a_switch_to_learning_something_new(name):
    use(name)
    copy = Path("params.yaml").read_text()  # It is edited as by hand, or by `dvc exp run -S`.
    sft = params.parse(copy.replace("objective: distill", "objective: sft"), "params.yaml")
    assert limits(sft) == {"max_loss_increase": 0.1 if name == "quick" else 0}
    taught = params.parse(copy.replace("model: null", "model: bigger"), "params.yaml")
    assert limits(taught, kl_to_original=0.1) == {"max_kl": 0.1 if name == "quick" else 0}


def test_a_preset_adds_the_parameters_that_an_older_file_lacks(capsys):
    expected = use("gpu")
    use("cpu")
    file = Path("params.yaml")
    file.write_text(re.sub(r"  (frozen_share|prose_share):.*\n", "", file.read_text()))
    assert params.load().data.prose_share == 0.25
    assert use("gpu").finetune == expected.finetune
    assert "finetune.frozen_share: (unset) -> 0.5" in capsys.readouterr().out
    assert use("cpu", "gpu") == expected


def test_no_value_is_left_over_from_an_earlier_preset():
    alone = {name: (use("cpu", name), Path("params.yaml").read_text()) for name in RECIPES}
    for earlier, later in itertools.permutations(RECIPES, 2):
        Path("params.yaml").write_text(alone[earlier][1])
        assert use(later) == alone[later][0], (earlier, later)


def test_a_preset_sets_the_formats():
    Path("presets/mine.yaml").write_text("export: {formats: [gguf-95, compressed-tensors]}")
    assert use("mine", "gpu").export.formats == ("gguf-95", "compressed-tensors")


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
