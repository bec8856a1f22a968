import re

import pytest
import yaml
from tiny import ROOT

from stages.core import params
from stages.core.errors import UserError
from stages.core.schema import Params


def test_params_yaml_has_every_parameter_with_a_comment():
    text = (ROOT / "params.yaml").read_text()
    written = [
        name
        for key, value in yaml.safe_load(text).items()
        for name in ([f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key])
    ]
    assert sorted(written) == sorted(params.names())
    assert all("# " in line for line in text.splitlines() if re.match(r" *\w+: [^ ]", line))
    params.parse(text, "params.yaml")


@pytest.mark.parametrize("spelling", ["5e-4", "5e-04", "5.0e-4", "0.0005", "5E-4", "'5e-4'"])
def test_every_spelling_of_a_rate_is_a_number(spelling):
    assert params.parse(f"lr: {spelling}", "f").lr == 5e-4


def test_values_are_read_as_dvc_reads_them():
    read = params.parse("seed: 010\ndata: {split: off, column: no, config: 2020}", "f")
    assert (read.seed, read.data.split, read.data.column) == (10, "off", "no")
    assert read.data.config == "2020"


@pytest.mark.parametrize("empty", ["", "null", "~", "''"])
def test_empty_spellings(empty):
    assert params.parse(f"teacher:\n  model: {empty}", "f") == Params()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(encoding):
    assert params.parse("lr: 0.5\r\nseed: 3\r\n".encode(encoding), "f").seed == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: abc", "lr is 'abc'"),
        ("lr: nan", "finite"),
        ("lr: -1", "greater than or equal to 0"),
        ("seed: true", "seed is 'true'"),
        ("model:", "model is empty"),
        ("data: {samples: 1.5}", "data.samples is '1.5'"),
        ("data: 3", "data must hold"),
        ("finetune: {epoch: 3}", "did you mean finetune.epochs"),
        ("finetune: {lr: 3}", r"did you mean lr\?"),
        ("compress: {mode: int3}", "'int4_asym' or 'int4_sym'"),
        ("compress: {group_size: 0}", "or -1"),
        ("teacher: {model: big}", "leave it empty"),
        ("lr: 0\nfinetune: {scale_lr: 0}", "nothing would learn"),
        ("finetune: {frozen_share: 2}", "finetune.frozen_share is '2': use auto"),
        ("data: {prose_share: 25%}", "data.prose_share is '25%'"),
        ("lr: [", "not valid YAML"),
        ("", "the file must hold"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(UserError, match=message):
        params.parse(text, "f")


def test_all_faults_are_reported_together():
    with pytest.raises(UserError, match=r"(?s)lr is.*wwb\.samples is"):
        params.parse("lr: x\nwwb: {samples: 0}", "f")
