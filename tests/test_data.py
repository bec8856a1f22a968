"""Readers, the split into parts, and tokenization."""

import json
from pathlib import Path

import datasets
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from stages.core import encoding, examples, pinning, readers, rows, splitting
from stages.core.errors import UserError
from stages.core.schema import Data

PARTS = ["train", "validation", "test"]
SMALL = Data(samples=6, seqlen=8, validation_samples=2, test_samples=2)
LINES = [f"This is sentence number {number} of a rather dull text.\n" for number in range(200)]


def words(text):
    return len(text.split())


def test_the_shipped_prompts_are_enough_and_distinct():
    training, selection, reported = (
        readers.prompts(tiny.ROOT / f"data/{name}_prompts.txt")
        for name in ("train", "selection", "eval")
    )
    assert len(reported) >= 100
    assert not readers.shared_prompts(training, selection + reported)
    assert not readers.shared_prompts(selection, reported)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "NA\nCafé, or tea?\n"),
        ("p.txt", "\ufeffNA\r\n\r\n  Café, or tea? \r\nNA"),
        ("p.txt", "NA\rCafé, or tea?\r"),
        ("p.csv", ' Prompts \nNA\n"Café, or tea?"'),
        ("p.CSV", '\ufeff,prompts,answers\r\n0,NA,x\r\n\r\n1,"Café, or tea?","y\nz"\r\n'),
    ],
)
def test_spellings_of_a_prompts_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert readers.prompts(tmp_path / name) == ["NA", "Café, or tea?"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "fine\nCafé".encode("cp1252"), "line 2: not UTF-8"),
        ("p.txt", "text".encode("utf-16-le"), "line 1: not UTF-8"),
        ("p.txt", b"\n \n", "no prompts"),
        ("p.jsonl", b"{}", "plain .txt"),
        ("p.csv", b"question\nWhy?", "no column 'prompts'"),
        ("p.csv", b"prompts\nCoffee, or tea?", "line 2: more cells"),
        ("p.csv", b'prompts\n"Why?\nHow?', "double quotes"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        readers.prompts(tmp_path / name)


@given(st.permutations(LINES[:60] * 3), st.integers(0, 99))
def test_parts_share_no_text_even_if_the_source_repeats_itself(lines, seed):
    parts = splitting.split_text(lines, words, SMALL, seed)
    dealt = "".join(passage for part in parts.values() for passage in part).splitlines()
    assert len(dealt) == len(set(dealt))
    for part, samples in splitting.sizes(SMALL).items():
        assert sum(map(words, parts[part])) >= samples * SMALL.seqlen


@given(st.integers(1, 40), st.integers(1, 99))
def test_held_out_parts_stay_put(samples, seed):
    other = SMALL.model_copy(update={"samples": samples})
    for before, after in [
        [splitting.split_text(LINES, words, *args) for args in [(SMALL, 0), (other, seed)]],
        [splitting.split_prompts(LINES[:30], *args) for args in [(SMALL, 0), (other, seed)]],
    ]:
        assert (before["test"], before["validation"]) == (after["test"], after["validation"])
        assert not set(after["train"]) & set(after["test"] + after["validation"])


@given(st.text("ab \n", max_size=300), st.integers(2, 30))
def test_passages_keep_every_word_of_a_text_with_no_repeats(text, length):
    unique = "".join(chr(0x4E00 + i) if c in "ab" else c for i, c in enumerate(text))
    passages = list(splitting._passages(unique.splitlines(keepends=True), length))
    assert "".join("".join(passages).split()) == "".join(unique.split())
    assert all(len(passage) < 2 * length for passage in passages)


def test_training_text_comes_from_beyond_the_pool_when_it_must(monkeypatch):
    monkeypatch.setattr(splitting, "_POOL_CHARS", 500)
    parts = splitting.split_text(LINES, words, SMALL.model_copy(update={"samples": 100}), 0)
    assert sum(map(words, parts["train"])) >= 800


def test_too_little_data_says_how_much_there_is():
    with pytest.raises(UserError, match=r"its 80 tokens give 5 training sequences.*is 6"):
        splitting.split_text(LINES[:8], words, SMALL, 0)
    with pytest.raises(UserError, match="has 4 usable prompts"):
        splitting.split_prompts(LINES[:4], SMALL, 0)


def test_text_is_packed_into_full_sequences():
    tokenizer = tiny.tokenizer()
    made = list(encoding.encode_rows(tokenizer, [{"text": line} for line in LINES[:5]], 16))
    assert all(len(one.tokens) == 16 and one.scored.all() for one in made)
    decoded = "".join(tokenizer.decode(one.tokens) for one in made)
    assert len(made) > 5 and "".join(LINES).startswith(decoded)


def test_each_sequence_opens_with_bos_if_the_tokenizer_adds_one():
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_bos_token = True
    made = list(encoding.encode_rows(tokenizer, [{"text": LINES[0]}], 8))
    assert made and all(list(one.tokens).count(0) == 1 and one.tokens[0] == 0 for one in made)


@pytest.mark.parametrize(
    ("template", "opening"), [(tiny.TEMPLATE, "<s>user\nWhy?</s>\n<s>assistant\n"), (None, "Why?")]
)
def test_only_the_completion_is_scored(template, opening):
    tokenizer = tiny.tokenizer(template)
    row = {"prompt": "Why?", "completion": "\nBecause.</s>"}
    [made] = encoding.encode_rows(tokenizer, [row], 64)
    assert tokenizer.decode(made.tokens) == opening + row["completion"]
    assert tokenizer.decode(made.tokens[1:][made.scored[:-1]]) == row["completion"]


def test_the_models_own_answers_are_seeded_and_the_held_out_ones_stay_put(project):
    def written(values):
        project.set(values)
        project.run("corpus")
        return {part: list(rows.read(Path("out/corpus"), part)) for part in PARTS}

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
    project.run("resolve", "preflight", "corpus", "tokenize")
    train, test = (list(rows.read(Path("out/corpus"), part)) for part in ("train", "test"))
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
        project.run("resolve", "preflight", "corpus", "tokenize")
        return [examples.read(Path("out/tokens"), part).tokens.tolist() for part in PARTS]

    from_hub = tokens()
    assert [len(part) for part in from_hub] == [24 * 48, 4 * 48, 4 * 48]
    Path("text.txt").write_bytes("".join(LINES).replace("\n", "\r\n").encode("utf-8-sig"))
    project.set({"data.source": "text.txt"})
    assert tokens() == from_hub


@pytest.mark.parametrize(
    ("key", "message"),
    [("column", "text columns: body"), ("split", "held"), ("config", "raw")],
)
def test_a_wrong_name_in_a_data_set_lists_the_right_ones(project, hub_data_set, key, message):
    project.set({f"data.{key}": "wrong"})
    with pytest.raises(SystemExit, match=message):
        project.run("resolve", "preflight", "corpus")
