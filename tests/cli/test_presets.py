import itertools
import re
import shutil
from pathlib import Path

import pytest
from tiny import ROOT

from quantmill import cli
from stages.core import params
from stages.core.data.settings import Data
from stages.core.quant.settings import Compress
from stages.core.runner.settings import Params
from stages.core.train.settings import Finetune

PRESETS = ["benchmark", "chat", "cpu", "distill", "gpu", "npu", "qat", "spinquant"]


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
    # A key that an older file lacks keeps its released default, so these are shipped apart.
    shipped = Params(
        data=Data(samples=112, prose_share=0.25),
        compress=Compress(calibration_samples=104),
        finetune=Finetune(skip_calibrated=True),
    )
    assert params.load(Path("presets/cpu.yaml")).model_dump(exclude_unset=True) == (
        shipped.model_dump()
    )
    assert use("gpu", "cpu") == shipped


def test_a_preset_adds_the_parameters_that_an_older_file_lacks(capsys):
    expected = use("gpu")
    use("cpu")
    file = Path("params.yaml")
    file.write_text(re.sub(r"  (frozen_share|prose_share):.*\n", "", file.read_text()))
    assert params.load().data.prose_share == 0
    assert use("gpu").finetune == expected.finetune
    assert "finetune.frozen_share: (unset) -> 0.5" in capsys.readouterr().out
    assert use("cpu", "gpu") == expected


@pytest.mark.parametrize(("earlier", "later"), list(itertools.permutations(PRESETS, 2)))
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
        ("seed: 4\nfinetune: {epoch: 2}", "finetune.epoch, which params.yaml lacks"),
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
