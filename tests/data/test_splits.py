"""The split into parts, and tokenization."""

import json
from pathlib import Path

import datasets
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from stages.core.data import corpus, examples, sequences, tokenization
from stages.core.data.readers import prompt_files, quotas, splits
from stages.core.data.readers.passages import units
from stages.core.data.settings import Data
from stages.core.errors import UserError
from stages.core.pipeline import pinning

PARTS = ["train", "validation", "test"]
SMALL = Data(samples=6, seqlen=8, validation_samples=2, test_samples=2)
LINES = [f"This is sentence number {number} of a rather dull text.\n" for number in range(200)]


def words(text):
    return len(text.split())


def sizes(data):
    return {"test": data.test_samples, "validation": data.validation_samples, "train": data.samples}


def split_text(lines, data, seed):
    def tokenize(unit):
        return unit.row | {"tokens": unit.row["text"].split()}

    source = splits.SourceSplit("text", lines, sizes(data))
    splits.Dealer(tokenize, data.seqlen, data.split_seed, seed).assign([source])
    splits.require_every_part([source])
    return {part: [row["text"] for row in found] for part, found in source.parts.items()}


def encoded(tokenizer, rows, seqlen):
    tokenized = (sequences.tokenized(tokenizer, seqlen, row) for row in rows)
    return sequences.packed(tokenized, seqlen, tokenization.bos_prefix(tokenizer))


def split_prompts(prompts, data, seed):
    return quotas.split_prompts(prompts, sizes(data), data.split_seed, seed)


def test_the_shipped_prompts_are_enough_and_distinct():
    training, selection, reported = (
        prompt_files.read(tiny.ROOT / f"data/{name}_prompts.txt")
        for name in ("train", "selection", "eval")
    )
    assert len(reported) >= 100
    assert not prompt_files.shared_prompts(training, selection + reported)
    assert not prompt_files.shared_prompts(selection, reported)


@given(st.permutations(LINES[:60] * 3), st.integers(0, 99))
def test_parts_share_no_text_even_if_the_source_repeats_itself(lines, seed):
    parts = split_text(lines, SMALL, seed)
    dealt = [set("".join(part).splitlines()) for part in parts.values()]
    assert len(set.union(*dealt)) == sum(map(len, dealt))
    for part, samples in sizes(SMALL).items():
        assert sum(map(words, parts[part])) >= samples * SMALL.seqlen


@given(st.integers(1, 40), st.integers(1, 99))
def test_held_out_parts_stay_put(samples, seed):
    other = SMALL.model_copy(update={"samples": samples})
    for before, after in [
        [split_text(LINES, *args) for args in [(SMALL, 0), (other, seed)]],
        [split_prompts(LINES[:30], *args) for args in [(SMALL, 0), (other, seed)]],
    ]:
        assert (before["test"], before["validation"]) == (after["test"], after["validation"])
        assert not set(after["train"]) & set(after["test"] + after["validation"])


@given(st.text("ab \n", max_size=300), st.integers(1, 3))
def test_passages_keep_every_word_of_a_text_with_no_repeats(text, seqlen):
    unique = "".join(chr(0x4E00 + i) if c in "ab" else c for i, c in enumerate(text))
    passages = [unit.row["text"] for unit in units(unique.splitlines(keepends=True), seqlen)]
    assert "".join("".join(passages).split()) == "".join(unique.split())
    assert all(len(passage) < 2 * 12 * seqlen for passage in passages)


def test_only_data_that_cannot_fill_three_parts_is_refused():
    assert all(split_text(LINES[:2], SMALL, 0).values())
    assert [len(set(part)) for part in split_prompts(LINES[:3], SMALL, 0).values()] == [1, 1, 1]
    with pytest.raises(UserError, match="nothing is left for the test part"):
        split_text(["Two words\n"], SMALL, 0)
    with pytest.raises(UserError, match="has 2 usable prompts"):
        split_prompts(LINES[:2], SMALL, 0)


def test_text_is_packed_into_full_sequences():
    tokenizer = tiny.tokenizer()
    made = list(encoded(tokenizer, [{"text": line} for line in LINES[:5]], 16))
    assert all(len(one.tokens) == 16 and one.scored.all() for one in made[:-1])
    decoded = "".join(tokenizer.decode(one.tokens) for one in made)
    assert len(made) > 5 and decoded == "".join(LINES[:5])


def test_each_sequence_opens_with_bos_if_the_tokenizer_adds_one():
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_bos_token = True
    made = list(encoded(tokenizer, [{"text": LINES[0]}], 8))
    assert made and all(list(one.tokens).count(0) == 1 and one.tokens[0] == 0 for one in made)


@pytest.mark.parametrize(
    ("template", "opening"), [(tiny.TEMPLATE, "<s>user\nWhy?</s>\n<s>assistant\n"), (None, "Why?")]
)
def test_only_the_completion_is_scored(template, opening):
    tokenizer = tiny.tokenizer(template)
    row = {"prompt": "Why?", "completion": "\nBecause.</s>"}
    [made] = encoded(tokenizer, [row], 64)
    assert tokenizer.decode(made.tokens) == opening + row["completion"]
    assert tokenizer.decode(made.tokens[1:][made.scored[:-1]]) == row["completion"]


def test_the_models_own_answers_are_seeded_and_the_held_out_ones_stay_put(project):
    def written(values):
        project.set(values)
        project.run("tokenize")
        return {part: list(corpus.read(Path("out/corpus"), part)) for part in PARTS}

    project.set({"data.source": "self", "data.samples": 6, "data.seqlen": 64})
    project.run("resolve", "preflight")
    first = written({})
    assert [len(first[part]) for part in PARTS] == [6, 4, 4]
    assert written({}) == first
    other = written({"seed": 1, "data.samples": 5})
    assert other["train"] != first["train"][:5]
    assert (other["validation"], other["test"]) == (first["validation"], first["test"])


@pytest.mark.parametrize(("share", "kinds"), [(0, "aaaaaaaa"), (0.25, "aapaaapa"), (1, "p" * 8)])
def test_prose_is_spread_through_the_training_part_alone(project, share, kinds):
    values = {"data.samples": 8, "data.seqlen": 64, "data.prose_share": share}
    project.set({"data.source": "self"} | values)
    project.run("resolve", "preflight", "tokenize")
    train, test = (list(corpus.read(Path("out/corpus"), part)) for part in ("train", "test"))
    assert "".join("p" if "prose" in row else "a" for row in train) == kinds
    assert all("prompt" in row for row in test)
    tokens = examples.read(Path("out/tokens"), "train")
    assert len(tokens) == 8
    for index in (index for index, kind in enumerate(kinds) if kind == "p"):
        assert tokens[index].scored.all() and len(tokens[index].tokens) > 48
        assert tokens[index].tokens.min() > 1  # no special token


@pytest.fixture
def hub_data_set(project, tmp_path, monkeypatch):
    """`maker/text` opens a local repository of the hub's layout, through the real `datasets`."""
    folder = tmp_path / "repository"
    folder.mkdir()
    lines = [json.dumps({"id": 1, "body": text}) for text in [None, *LINES]]
    (folder / "held.jsonl").write_text("\n".join(lines))
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: raw\n  data_files:\n  - split: held\n"
        "    path: held.jsonl\n---\n"
    )
    pinning.REVISIONS.write_text(f"datasets/maker/text: {'a' * 40}")
    load = datasets.load_dataset

    def load_locally(name, config, revision, **options):
        assert (name, revision) == ("maker/text", "a" * 40)
        return load(str(folder), config, **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    project.set({"data.source": "maker/text", "data.config": "raw"})
    project.set({"data.split": "held", "data.column": "body"})


def test_a_hub_data_set_gives_the_same_tokens_as_its_text_in_a_file(project, hub_data_set):
    def tokens():
        project.run("resolve", "preflight", "tokenize")
        return [examples.read(Path("out/tokens"), part).tokens.tolist() for part in PARTS]

    from_hub = tokens()
    assert [len(part) for part in from_hub] == [24 * 48, 4 * 48, 4 * 48]
    Path("text.txt").write_bytes("".join(LINES).replace("\n", "\r\n").encode("utf-8-sig"))
    project.set({"data.source": "text.txt"})
    assert tokens() == from_hub


@pytest.mark.parametrize(
    ("key", "message"),
    [("column", "the row has id, body"), ("split", "held"), ("config", "raw")],
)
def test_a_wrong_name_in_a_data_set_lists_the_right_ones(project, hub_data_set, key, message):
    project.set({f"data.{key}": "wrong"})
    with pytest.raises(SystemExit, match=message):
        project.run("resolve", "preflight", "tokenize")
