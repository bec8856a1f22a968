"""What is in a stage's key, and what is not."""

import shutil
from pathlib import Path

import pytest
import tiny

from stages.core import params
from stages.core.embedding import settings as embedding_settings
from stages.core.errors import UserError
from stages.core.pipeline import artifacts, code_digests, keys
from stages.core.pipeline.settings import Params

STAGES = list(keys.declared("resolve"))[1:]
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


def test_a_key_holds_no_code_that_its_stage_cannot_use():
    having = {stage: keys.of(stage, Params())["code"] for stage in STAGES}
    excel = {
        stage for stage, code in having.items() if "stages.core.data.readers.sheet_rows" in code
    }
    assert excel <= {"preflight", "corpus", "references", "selection"}
    assert not any("stages.core.paths" in code for code in having.values())
    assert "stages.core.quant.settings" in having["sensitivity"]


def test_every_parameter_that_can_change_a_result_is_in_a_key():
    pinned = {"selection.prompts", "selection.similarity_model", "export.formats"}  # or properties
    for p, stages in [(Params(), STAGES), (embedding_settings.Params(), EMBED)]:
        read = {name for stage in stages for name in keys.parameters(stage, p)}
        assert {n for n in p.result_values() if not n.startswith("wandb.")} - pinned <= read


def test_these_parameters_only_trade_memory_for_time():
    trainer = {"microbatch_size", "gradient_checkpointing", "checkpoint_seconds"}
    tuning = {f"finetune.{name}" for name in (*trainer, "processes", "sharding")}
    batches = {f"{name}.batch_size" for name in ("teacher", "selection", "wwb", "lm_eval")}
    expected = tuning | batches | {"teacher.sharding", *(f"rotate.{name}" for name in trainer)}
    assert set(params.names()) - Params().result_values().keys() == expected | {"compress.device"}
    left_out = (
        set(params.names(embedding_settings.Params))
        - embedding_settings.Params().result_values().keys()
    )
    assert left_out == tuning | {"evaluate.batch_size"}


def test_a_key_has_values_and_not_their_spellings():
    spelt = [params.parse(text, "f") for text in ("lr: 4e-4", "lr: 0.0004\nfinetune: {warmup: .1}")]
    assert (
        keys.of("finetune", spelt[0])
        == keys.of("finetune", spelt[1])
        == keys.of("finetune", Params())
    )


def test_the_trainer_and_the_reported_prompts_reach_only_their_stages():
    assert [s for s in STAGES if "stages.core.train.loop" in keys.modules(s)] == [
        "rotate",
        "tune_float",
        "finetune",
    ]
    judging = [s for s in STAGES if any(n.startswith("wwb.") for n in keys.parameters(s, Params()))]
    assert all(name == "references" or name.startswith("evaluate_") for name in judging)


@pytest.mark.parametrize(
    ("library", "reruns", "stays"),
    [
        ("torch", "corpus teacher compress finetune evaluate_tuned", "export"),
        ("tokenizers", "tokenize references", "export evaluate"),
        ("openvino", "export_tuned evaluate_tuned speed", "teacher compress finetune"),
        ("nncf", "compress finetune", "corpus teacher references export_original"),
        ("sentence-transformers", "evaluate_tuned", "compress finetune"),
    ],
)
def test_a_library_is_in_the_keys_of_the_stages_that_it_computes(library, reruns, stays):
    having = {stage for stage in STAGES if library in keys.of(stage, Params())["libraries"]}
    assert having >= set(reruns.split()) and not having & set(stays.split())


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ('PARAMS = "data.seqlen"\nfrom stages.core.model import heads', 1),
        ("from .core.model import heads\ncfg = load()", None),
    ],
)
def test_a_users_own_stage_gets_a_whole_key(tmp_path, monkeypatch, body, count):
    shutil.copytree(tiny.ROOT / "stages", tmp_path / "stages")
    (tmp_path / "stages/mine.py").write_text(f"import scipy, sklearn\n{body}")
    monkeypatch.setattr(keys, "ROOT", tmp_path)
    key = keys.of("mine", Params())
    assert "stages.core.model.heads" in key["code"]
    assert {"scipy", "sklearn"} <= key["libraries"].keys()
    assert len(key["params"]) == (count or len(Params().result_values()))

    (tmp_path / "stages/mine.py").write_text('PARAMS = "data.seqlength"')
    with pytest.raises(UserError, match=r"declares data.seqlength, which is no parameter"):
        keys.of("mine", Params())

    (tmp_path / "stages/mine.py").write_text("\ndef (")
    with pytest.raises(UserError, match=r"mine.py, line 2: invalid syntax"):
        keys.of("mine", Params())


def test_a_stage_is_handed_only_what_it_declares(project):
    with params.restricted(["seed", "data.seqlen", "chat"]):
        p = params.load()
    assert (p.seed, p.data.seqlen, p.chat.options) == (0, 48, {})
    with pytest.raises(UserError, match=r"reads data.samples, which it does not declare"):
        p.data.samples  # noqa: B018
    with pytest.raises(UserError, match="reads lr, which"):
        p.lr  # noqa: B018


def test_a_stage_that_runs_without_resolve_renews_its_key(project):
    project.run("resolve")
    project.set({"data.seqlen": 40})
    project.run("preflight")
    assert artifacts.read_record(Path("out/keys/preflight.json"))["params"]["data.seqlen"] == 40


def test_the_embedding_pipelines_keys_follow_the_same_rules(embedding):
    def changed(values):
        before = {file.stem: file.read_bytes() for file in Path("out/keys").glob("*")}
        embedding.set(values)
        embedding.run("embed.resolve")
        return {f.stem for f in Path("out/keys").iterdir() if before.get(f.stem) != f.read_bytes()}

    assert len(changed({})) == len(EMBED)
    assert changed({"finetune.microbatch_size": 3, "evaluate.batch_size": 2}) == set()
    assert changed({"lr": 1e-3}) == {"finetune", "export"}
