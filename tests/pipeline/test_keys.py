"""What is in a stage's key, and what is not."""

import shutil
from pathlib import Path

import pytest
import tiny

from stages.core import params, paths
from stages.core.embedding import settings as embedding_settings
from stages.core.errors import UserError
from stages.core.pipeline import artifacts, code_digests, keys
from stages.core.pipeline.settings import Params

ENTRIES = ["openvino", "gguf", "gguf-Q8_0", "gguf-0.2", "gguf-codes", "compressed-tensors"]


def listing(entries=ENTRIES, **sections):
    return Params.model_validate({"export": {"formats": entries}, **sections})


def all_keys(p):
    return {stage: keys.of(stage, p) for stage in keys.keyed("resolve", p)}


def changed(before, after):
    return {stage for stage in before.keys() & after.keys() if before[stage] != after[stage]}


def each(stages, entries=ENTRIES):
    return {f"{stage}@{entry}" for stage in stages.split() for entry in entries}


def names(stages):
    return {stage.partition("@")[0] for stage in stages}


@pytest.fixture(scope="module")
def default():
    return all_keys(listing())


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the pipeline to edit, from which the keys are now made."""
    shutil.copytree(tiny.ROOT / "stages", tmp_path / "stages", ignore=lambda *_: ["__pycache__"])
    shutil.copy(tiny.ROOT / "dvc.yaml", tmp_path)
    monkeypatch.setattr(paths, "ROOT", tmp_path)
    return tmp_path / "stages"


ROUNDING = {"calibration", "sensitivity", *each("compress")}
GGUF = [entry for entry in ENTRIES if entry.startswith("gguf")]
EMBED = list(keys.declared("embed.resolve"))[1:]
SOURCE = '''"""A module."""
def scale(rows, file):
    """Doubles."""
    for row in rows:  # each
        if row < 0:
            raise UserError(f"{row} is negative.")
        if row == 5:
            raise UnusableError("five")
        print("one more", work(1, "fast"), f"and {work(3)}")
        print("total", file=file)
        yield 2 * row, "label"

running.run(main, "Lower it.")
'''


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("A module.", "Another text.", False),
        ('    """Doubles."""\n', "", False),
        ("# each", "# every one", False),
        ("2 * row, ", "(2*row),", False),
        ("is negative.", "is below 0.", False),
        ("one more", "another", False),
        ("Lower it.", "Use less.", False),
        ("work(1", "work(2", True),
        ("work(3", "work(4", True),
        ("fast", "slow", True),
        ("2 * row", "2.0 * row", True),
        ("row < 0", "row <= 0", True),
        ("label", "name", True),
        ("five", "5", True),
        ("total", "sum", True),
        ("        yield", "    yield", True),
        ("run(main", "run(other", True),
    ],
)
def test_a_digest_changes_with_logic_and_not_with_prose(old, new, counts):
    assert old in SOURCE
    before, after = (code_digests.of_module(s.encode()) for s in (SOURCE, SOURCE.replace(old, new)))
    assert (before != after) == counts


def test_a_key_holds_no_code_that_its_stage_cannot_use(default):
    def having(module):
        return {stage for stage, key in default.items() if f"stages.core.{module}" in key["code"]}

    assert not having("data.readers.sheet_rows") & {*ROUNDING, "teacher", *each("export")}
    assert names(having("train.loop")) == {"rotate", "tune_float", "finetune"}
    assert not having("paths") and "sensitivity" in having("quant.settings")


def test_every_parameter_that_can_change_a_result_is_in_a_key():
    pinned = {"selection.prompts", "selection.similarity_model"}
    for p, stages in [(Params(), list(all_keys(Params()))), (embedding_settings.Params(), EMBED)]:
        read = {name for stage in stages for name in keys.parameters(stage, p)}
        assert {n for n in p.result_values() if not n.startswith("wandb.")} - pinned <= read


def test_an_entry_depends_on_no_other_and_a_shared_stage_not_on_the_list(default):
    for entries in [*([entry] for entry in ENTRIES), ENTRIES[::-1]]:
        assert changed(default, all_keys(listing(entries))) == {"preflight", "evaluate"}


@pytest.mark.parametrize(
    ("entry", "folder", "library"),
    [
        ("openvino", "openvino", "openvino"),
        ("gguf-Q8_0", "gguf", "gguf"),
        ("compressed-tensors", "compressed_tensors", "compressed_tensors"),
    ],
)
def test_a_formats_code_and_library_are_only_in_its_own_keys(default, entry, folder, library):
    own_stages = {stage for stage in default if f"@{entry.split('-')[0]}" in stage}
    for stage in default.keys() - own_stages - {"preflight"}:
        assert library not in default[stage]["libraries"], stage
        assert f"stages.core.formats.{folder}" not in default[stage]["code"], stage
    writing = each("score_initial export score", [entry])
    assert all(library in default[stage]["libraries"] for stage in writing)
    assert not any(library in default[stage]["libraries"] for stage in ROUNDING)


@pytest.mark.parametrize(
    ("files", "reruns"),
    [
        ("evaluation/gates.py", {"evaluate"}),
        ("report/*.py", {"evaluate"}),
        ("formats/*/writer.py", each("score_initial export", ["openvino", *GGUF])),
        ("formats/*/reader.py", each("score_initial score", ["openvino", *GGUF])),
        ("formats/*/checkpoint.py", each("score_initial export score", ["compressed-tensors"])),
        ("formats/gguf/[optv]*.py", each("export", GGUF)),
        ("formats/openvino/[cefgirt]*.py", each("export", ["openvino"])),
        ("model/huggingface.py", {"export_float"}),
    ],
)
def test_an_edit_to_what_writes_reads_or_judges_rounds_nothing_again(
    default, source, files, reruns
):
    for file in source.glob(f"core/{files}"):
        file.write_text(file.read_text() + "LOGIC = True\n")
    stages = changed(default, all_keys(listing()))
    assert stages >= reruns and not stages & ROUNDING
    assert "evaluate" not in stages or stages == {"evaluate"}


def test_a_ggufs_header_reaches_the_rounding_only_under_a_budget(project):
    def sizes(values):
        project.set(values)
        project.run("resolve", "preflight", "prepare")
        return [project.read(f"out/prepared/{entry}/sizes.json") for entry in project.formats()]

    before = sizes({"export.formats": ["gguf-Q8_0", "gguf", "gguf-codes"]})
    assert sizes({"chat.system": "A system prompt makes the header longer. " * 3}) == before
    bounded = sizes({"compress.size_mb": 0.2})
    assert [old == new for old, new in zip(before, bounded, strict=True)] == [True, False, False]


def test_only_the_verdict_depends_on_the_templates(default):
    assert [stage for stage in default if paths.TEMPLATES in keys.dependencies(stage)] == [
        "evaluate"
    ]


def test_the_rank_of_the_adapters_is_in_the_keys_of_tuning_alone(default):
    stages = changed(default, all_keys(listing(compress={"lora_rank": 3})))
    assert stages == {"tune_float", "evaluate", *each("finetune")}


@pytest.mark.parametrize(
    ("values", "entries"),
    [
        ({"size_mb": 90}, ["openvino", "gguf", "gguf-codes", "compressed-tensors"]),
        ({"group_size": 32}, ["openvino", "gguf-codes", "compressed-tensors"]),
    ],
)
def test_compress_reaches_only_the_entries_that_follow_it(default, values, entries):
    stages = changed(default, all_keys(listing(compress=values)))
    assert {stage.partition("@")[2] for stage in stages} == {"", *entries}
    assert stages & ROUNDING == each("compress", entries)


def test_a_gate_reruns_only_the_verdict(default):
    assert changed(default, all_keys(listing(gates={"max_kl": 0.5}))) == {"evaluate"}


def test_the_reported_prompts_reach_only_the_scores(default):
    stages = changed(default, all_keys(listing(wwb={"samples": 3})))
    assert stages == {"references", *each("score_initial score")}


def test_these_parameters_only_trade_memory_for_time():
    trainer = {"microbatch_size", "gradient_checkpointing", "checkpoint_seconds"}
    tuning = {f"finetune.{name}" for name in (*trainer, "processes", "sharding")}
    batches = {f"{name}.batch_size" for name in ("data", "teacher", "selection", "wwb", "lm_eval")}
    expected = tuning | batches | {"teacher.sharding", *(f"rotate.{name}" for name in trainer)}
    assert set(params.names()) - Params().result_values().keys() == expected | {"compress.device"}
    left_out = (
        set(params.names(embedding_settings.Params))
        - embedding_settings.Params().result_values().keys()
    )
    assert left_out == tuning | {"evaluate.batch_size"}


def test_a_key_has_values_and_not_their_spellings():
    spelt = [params.parse(text, "f") for text in ("lr: 4e-4", "lr: 0.0004\nfinetune: {warmup: .1}")]
    first, second, third = (keys.of("finetune@openvino", p) for p in (*spelt, Params()))
    assert first == second == third


@pytest.mark.parametrize(
    ("library", "reruns", "stays"),
    [
        ("torch", "tokenize teacher compress@gguf finetune@openvino score@gguf", "evaluate"),
        ("tokenizers", "tokenize references", "evaluate"),
        ("nncf", "finetune@openvino", "teacher compress@openvino finetune@gguf export@gguf"),
        ("sentence-transformers", "score@openvino", "compress@openvino finetune@openvino"),
        ("matplotlib", "evaluate", "score@openvino"),
    ],
)
def test_a_library_is_in_the_keys_of_the_stages_that_it_computes(default, library, reruns, stays):
    having = {stage for stage, key in default.items() if library in key["libraries"]}
    assert having >= set(reruns.split()) and not having & set(stays.split())


def test_nncf_rounds_only_with_awq():
    p = listing(["openvino", "gguf"], compress={"init": "awq"})
    assert "nncf" in keys.of("compress@openvino", p)["libraries"]
    assert "nncf" not in keys.of("compress@gguf", p)["libraries"]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ('PARAMS = "data.seqlen"\nfrom stages.core.model import heads', 1),
        ("from .core.model import heads\ncfg = load()", None),
    ],
)
def test_a_users_own_stage_gets_a_whole_key(source, body, count):
    (source / "mine.py").write_text(f"import scipy, sklearn\n{body}")
    key = keys.of("mine", Params())
    assert "stages.core.model.heads" in key["code"]
    assert {"scipy", "sklearn"} <= key["libraries"].keys()
    assert len(key["params"]) == (count or len(Params().result_values()))

    (source / "mine.py").write_text('PARAMS = "data.seqlength"')
    with pytest.raises(UserError, match=r"declares data.seqlength, which is no parameter"):
        keys.of("mine", Params())

    (source / "mine.py").write_text("\ndef (")
    with pytest.raises(UserError, match=r"mine.py, line 2: invalid syntax"):
        keys.of("mine", Params())


def test_a_users_own_foreach_over_another_list_is_no_format(source):
    (source / "mine.py").write_text('PARAMS = "lr"')
    with (source.parent / "dvc.yaml").open("a") as file:
        file.write("  mine: {foreach: [a, b], do: {cmd: mine, deps: [out/keys/mine.json]}}\n")
    assert "mine" in all_keys(Params())


def test_a_stage_is_handed_only_what_it_declares(project):
    with params.restricted(["seed", "data.seqlen", "chat"]):
        p = params.load()
    assert (p.seed, p.data.seqlen, p.chat.options) == (0, 48, {})
    with pytest.raises(UserError, match=r"reads data.samples, which it does not declare"):
        p.data.samples  # noqa: B018
    with pytest.raises(UserError, match="reads lr, which"):
        p.lr  # noqa: B018


def test_a_stage_that_runs_without_resolve_renews_its_key(project):
    project.set({"export.formats": ["compressed-tensors"]})
    project.run("resolve")
    project.set({"data.seqlen": 40})
    project.run("preflight")
    assert artifacts.read_record(Path("out/keys/preflight.json"))["params"]["data.seqlen"] == 40


def test_the_embedding_pipelines_keys_follow_the_same_rules(embedding):
    def rewritten(values):
        before = {file.stem: file.read_bytes() for file in Path("out/keys").glob("*")}
        embedding.set(values)
        embedding.run("embed.resolve")
        return {f.stem for f in Path("out/keys").iterdir() if before.get(f.stem) != f.read_bytes()}

    assert len(rewritten({})) == len([*EMBED, paths.PROVENANCE])
    assert rewritten({"finetune.microbatch_size": 3, "evaluate.batch_size": 2}) == set()
    assert rewritten({"lr": 1e-3}) == {"finetune", "export", "provenance"}
