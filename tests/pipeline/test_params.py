import re

import parameter_page
import pytest
import yaml
from tiny import ROOT

from stages.core import params
from stages.core.embedding import settings as embedding
from stages.core.errors import UserError
from stages.core.pipeline.settings import Params


@pytest.mark.parametrize(("folder", "schema"), [(".", Params), ("embed", embedding.Params)])
def test_params_yaml_is_the_schemas_defaults_and_comments(folder, schema):
    file = ROOT / folder / "params.yaml"
    text = file.read_text()
    assert text == parameter_page.params_yaml(schema()), "run `python -m tests.parameter_page`"
    assert all("# " in line for line in text.splitlines() if re.match(r" *\w+: [^ ]", line))
    assert params.load_as(schema, file) == schema()


@pytest.mark.parametrize("name", ["params.yaml", "params_with_fewer_keys.yaml"])
def test_a_released_file_is_read_whole(name):
    text = (ROOT / "tests/compat/format_1" / name).read_text()
    written, read = yaml.safe_load(text), params.parse(text, "params.yaml").model_dump(mode="json")
    for key, value in written.items():
        if isinstance(value, dict):
            assert value.items() <= read[key].items()
        else:
            assert value == read[key]


@pytest.mark.parametrize("spelling", ["5e-4", "5e-04", "5.0e-4", "0.0005", "5E-4", "'5e-4'"])
def test_every_spelling_of_a_rate_is_a_number(spelling):
    assert params.parse(f"lr: {spelling}", "f").lr == 5e-4


def test_values_are_read_as_dvc_reads_them():
    read = params.parse("seed: 010\ndata: {split: off, column: no, config: 2020}", "f")
    assert (read.seed, read.data.split, read.data.column) == (10, "off", "no")
    assert read.data.config == "2020"
    assert params.parse("data: {config: 1.10}", "f").data.config == "1.10"


@pytest.mark.parametrize("empty", ["", "null", "~", "''"])
def test_empty_spellings(empty):
    assert params.parse(f"teacher:\n  model: {empty}", "f") == Params()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_from_windows(tmp_path, encoding):
    text = (ROOT / "params.yaml").read_text().replace("source: self", "source: café.txt")
    (tmp_path / "params.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    read = params.load(tmp_path / "params.yaml")
    assert read == params.parse(text, "f") and read.data.source == "café.txt"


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
        ("finetune: {lr: 3}", r"did you mean lr or rotate.lr\?"),
        ("compress: {mode: int3}", "'int8' or 'none'"),
        ("compress: {group_size: 0}", "or -1"),
        ("finetune: {processes: 0}", "use auto, or a number"),
        ("lr: 0\nfinetune: {scale_lr: 0}", "nothing would learn"),
        ("finetune: {frozen_share: 2}", "finetune.frozen_share is '2': use auto"),
        ("data: {prose_share: 25%}", "data.prose_share is '25%'"),
        ("LR: 1", r"did you mean lr or rotate.lr\?"),
        ("lr: 1\nlr: 2", 'line 2: .*duplicate key "lr"'),
        ("data: {source: []}", "data.source is"),
        ("data: {source: [{source: a, weight: 0}]}", "data.source.0.weight is '0'"),
        ("data: {source: [{source: a, wait: 1}]}", "not a key of a source; use source, weight"),
        ("data: {source: [{weight: 1}]}", "data.source.0.source is missing"),
        ("data: {column: [a, b, c, d]}", r"\[user, assistant\]"),
        ("export: {formats: []}", "export.formats is .*`quantmill upgrade`"),
        ("export: {formats: gguf}", "export.formats is .*`quantmill upgrade`"),
        ("gguf: {types: [Q8_0]}", "entries of export.formats.*`quantmill upgrade`"),
        ("export: {formats: [onnx]}", "onnx is no format. Use openvino"),
        ("export: {formats: [gguf, gguf-Q4_K_M]}", "are one file"),
        ("hf_token: x", "hf auth login"),
        ("lr: " + "[" * 10**5, "nested deeper than the limit of 32"),
        ("lr: &a [*a]", "lr is .*valid number"),
        ("lr: [", "not valid YAML"),
        ("", "the file must hold"),
    ],
    ids=lambda value: value[:40],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(UserError, match=message):
        params.parse(text, "f")


def test_all_faults_are_reported_together():
    with pytest.raises(UserError, match=r"(?s)lr is.*wwb\.samples is"):
        params.parse("lr: x\nwwb: {samples: -1}", "f")
