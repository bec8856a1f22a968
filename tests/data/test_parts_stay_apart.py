"""Which rows are held out, and that none of them is trained on. Model-written data."""

import json
import math
import random
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import tiny

from stages.core.data import chat_template, corpus, examples
from stages.core.data.readers import quotas, splits
from stages.core.data.readers.row_formats import Chat, Document

AUTO = {f"data.{key}": "auto" for key in ("samples", "test_samples", "validation_samples")}


def chat(*contents):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return Chat(turns, "")


def deal(*sources, auto=()):
    """Each source is its items and its own held-out parts. Every row is used."""

    def tokenize(unit):
        return unit.row | {"tokens": unit.row.get("text", "a b").split()}

    wanted = {"test": 32, "validation": 16, "train": 0}
    dealt = [
        splits.SourceSplit("d", items, dict(wanted), held_out=parts) for items, parts in sources
    ]
    options = {"auto": auto} if auto else {}
    splits.Dealer(tokenize, 32, 0, 0, math.inf, **options).assign(dealt)
    return {part: [row for s in dealt for row in s.parts[part]] for part in quotas.PARTS}


def parts_of_rows(items, auto=quotas.HELD_OUT):
    return {
        line: part
        for part, rows in deal((items, {}), auto=auto).items()
        for row in rows
        for line in (row["text"].splitlines() if "text" in row else [str(row["messages"])])
    }


@pytest.mark.parametrize("count", [60, 200, 1000, 5000])
@pytest.mark.parametrize(
    "make", [lambda n: chat(f"Topic {n}", "Yes."), lambda n: Document(f"Note {n} " * 16, "")]
)
def test_added_rows_move_no_old_row(make, count):
    before = parts_of_rows(map(make, range(count)))
    after = parts_of_rows(map(make, range(-25, count + 25)))
    assert len(before) == count and set(before.values()) == set(quotas.PARTS)
    assert before.items() <= after.items()


def test_with_fixed_sizes_an_added_row_can_only_take_a_held_out_ones_place():
    rows = [chat(f"Topic {n}", "Yes.") for n in range(400)]
    before, after = parts_of_rows(rows[:300], auto=()), parts_of_rows(rows, auto=())
    assert {after[row] for row in before if after[row] != before[row]} == {"train"}
    assert [list(after.values()).count(part) for part in quotas.HELD_OUT] == [32, 16]


def test_lines_added_at_the_top_move_no_distant_line():
    lines = [f"This is line {n} of a rather dull text.\n" for n in range(1000)]
    before, after = parts_of_rows(lines[53:]), parts_of_rows(lines)
    assert all(before[line.strip()] == after[line.strip()] for line in lines[150:])


def test_added_prompts_move_no_old_prompt():
    prompts, wanted = (
        [f"Topic {n}" for n in range(150)],
        {"test": 32, "validation": 16, "train": -1},
    )
    before, after = (quotas.split_prompts(p, wanted, 0, 0, False) for p in (prompts[:100], prompts))
    assert all(set() < set(before[part]) <= set(after[part]) for part in quotas.PARTS)


def test_the_stage_scores_the_same_old_rows_after_more_are_added(project):
    def held_out(count):
        rows = [{"prompt": f"Topic {n}", "completion": "Yes."} for n in range(count)]
        tiny.write_jsonl("d.jsonl", rows)
        project.run("resolve", "tokenize")
        parts = [list(corpus.read(Path("out/corpus"), part)) for part in quotas.HELD_OUT]
        assert len(examples.read(Path("out/tokens"), "test")) == len(parts[0]) > 32
        return [{int(row["messages"][0]["content"][6:]) for row in rows} for rows in parts]

    project.run("resolve", "preflight")
    project.set(AUTO | {"data.source": "d.jsonl", "finetune.objective": "sft"})
    assert held_out(700) == [{n for n in part if n < 700} for part in held_out(750)]


@pytest.mark.parametrize(("count", "choices"), [(5000, 25), (1000, 25), (2000, 100)])
@pytest.mark.parametrize(
    "rest",
    [
        lambda n: [f"Answer {n}"],
        lambda n: ["Which order?", f"Order {n}", "It is on its way."],
        lambda n: ["Which kind?", f"Kind {n % 2}", "Which order?", f"Order {n}", "Sent."],
    ],
)
def test_every_choice_of_a_menu_is_taught(count, choices, rest):
    parts = deal(([chat(f"Choice {n % choices}", *rest(n)) for n in range(count)], {}))
    openings = {part: {row["messages"][0]["content"] for row in parts[part]} for part in parts}
    assert len(openings["train"]) == choices and len(openings["test"]) > 10
    assert sum(map(len, parts.values())) == count


@pytest.mark.parametrize(
    "branches",
    [
        [[f"Reply {k}"] for k in range(4)],
        [["So.", f"Question {k}", "Thus."] for k in range(4)],
        [["So.", *["And then?", "More."] * k] for k in range(30)],
    ],
)
def test_the_branches_of_a_conversation_go_to_one_part(branches):
    parts = deal(([chat(f"Topic {n}", *rest) for n in range(60) for rest in branches], {}))
    topics = [{row["messages"][0]["content"] for row in rows} for rows in parts.values()]
    assert all(topics) and len(set.union(*topics)) == sum(map(len, topics)) == 60


def note(number, words, width):
    text = " ".join(f"n{number}w{k}" for k in range(words))
    return textwrap.fill(text, width)


def as_lines(texts):
    return [line for text in texts for line in f"{text}\n".splitlines(True)]


def as_documents(texts):
    return [Document(text, "") for text in texts]


def words_of(rows):
    return {word for row in rows for word in row["text"].split()}


@pytest.mark.parametrize("part", quotas.HELD_OUT)
@pytest.mark.parametrize(("words", "width"), [(2, 80), (9, 20), (60, 20), (60, 80), (300, 9999)])
@pytest.mark.parametrize(("source", "own"), [(as_documents, as_lines), (as_lines, as_documents)])
def test_the_users_held_out_text_is_not_trained_on(source, own, words, width, part):
    texts = [note(n, words, width) for n in range(400)]
    parts = deal((source(texts), {part: own(texts[:30])}))
    held_out, trained = words_of(parts[part]), words_of(parts["train"])
    assert held_out and len(trained) > 150 * words
    # Where a passage cuts a text, a scrap that is shorter than a phrase may go unnoticed.
    shared = Counter(word.partition("w")[0] for word in held_out & trained)
    assert max(shared.values(), default=0) < min(13, words / 2) and len(shared) <= 3


def test_nor_is_it_with_other_line_breaks():
    texts = [note(n, 100, 9999) for n in range(50)]
    parts = deal((as_documents(texts), {"test": as_lines(note(n, 100, 25) for n in range(9))}))
    assert not words_of(parts["test"]) & words_of(parts["train"])


def test_one_source_of_a_blend_does_not_teach_what_another_holds_out():
    texts = [note(n, 9, 80) for n in range(400)]
    parts = deal((as_documents(texts), {}), (as_lines(texts), {}))
    assert parts["train"] and not words_of(parts["test"]) & words_of(parts["train"])


def test_a_footer_that_every_document_has_is_no_leak():
    texts = [f"{note(n, 9, 80)}\n{note('footer', 50, 80)}" for n in range(60)]
    parts = deal((as_documents(texts[:50]), {"test": as_lines(texts[50:])}))
    assert len(parts["train"]) + len(parts["validation"]) == 50


def test_sft_keeps_a_text_file_of_tests_out_of_rows_of_text(project):
    texts = [" ".join(random.Random(n).choices("abcdefgh", k=30)) for n in range(60)]
    tiny.write_jsonl("d.jsonl", [{"text": text} for text in texts])
    Path("t.txt").write_text("\n".join(texts[:20]))
    project.set(
        AUTO | {"data.source": "d.jsonl", "data.test": "t.txt", "finetune.objective": "sft"}
    )
    project.run("resolve", "preflight", "tokenize")
    rows = (
        row for part in ("train", "validation") for row in corpus.read(Path("out/corpus"), part)
    )
    assert {row["text"] for row in rows} == set(texts[20:])
    assert json.loads(Path("out/corpus/manifest.json").read_text())["dropped"]


@pytest.mark.parametrize("marks", ["</s>", "</s> ", "<s>"])
def test_a_reply_full_of_special_tokens_is_read(marks):
    """A search that starts anew at each of them would take a quarter of an hour."""
    tokenizer, turns = tiny.tokenizer(), chat("Why?", f"So {marks * 200_000}it is.</s>").messages
    example = chat_template.encode(tokenizer, turns, 64, [])
    assert f"So {marks * 3}" in tokenizer.decode(example.tokens)
