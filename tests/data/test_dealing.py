"""The parts share nothing that matters, and lose nothing that they need not. Model-written data."""

import io
import random
import sys
import time
from functools import partial
from pathlib import Path

import datasets
import pyarrow
import pytest
import tiny
from pyarrow import parquet
from pyarrow.dataset import ParquetFragmentScanOptions

from stages.core.data import corpus
from stages.core.data.readers import hub_rows, prompt_files, sources, splits
from stages.core.data.readers.row_formats import Chat, Document
from stages.core.data.settings import Source
from stages.core.errors import UserError
from stages.core.pipeline import pins

HELLOS = {"Hi", "Hello", "Hey"}


def deal(items, seed=0, samples=1, seqlen=16, validation_samples=8, test_samples=8):
    wanted = {"test": test_samples, "validation": validation_samples, "train": samples}
    source = splits.SourceSplit("d", items, wanted)

    def tokenize(unit):
        return unit.row | {"tokens": unit.row.get("text", "a b").split()}

    splits.Dealer(tokenize, seqlen, 0, seed).assign([source])
    splits.require_every_part([source])
    return source


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return Chat([{"role": "system", "content": system}] * bool(system) + turns, "")


@pytest.mark.parametrize(
    "make",
    [
        lambda hello, n: chat(hello, "How can I help?", f"Where is order {n}?", "On its way."),
        lambda hello, n: chat(hello, "Yes?", "A question.", "Go on.", f"Is {n} odd?", "Maybe."),
        lambda hello, n: chat(hello, "Fine.", system=f"You look after account {n}."),
        lambda hello, n: chat(hello, f"Greeting number {n}"),
    ],
)
def test_chats_that_share_only_a_greeting_are_all_used(make):
    source = deal([make(sorted(HELLOS)[n % 3], n) for n in range(300)], samples=284)
    assert not source.dropped
    held_out = source.parts["test"] + source.parts["validation"]
    assert len({turn["content"] for row in held_out for turn in row["messages"]} & HELLOS) == 3


def test_a_conversation_stays_with_its_own_beginnings_even_after_a_greeting():
    turns = [["Hi", "Yes?", f"Topic {n}", "So.", "Why?", "Thus."] for n in range(100)]
    source = deal([chat(*own[:end]) for own in turns for end in (4, 6)], samples=150)
    topics = [{row["messages"][2]["content"] for row in rows} for rows in source.parts.values()]
    assert len(set.union(*topics)) == sum(map(len, topics))


def test_a_document_goes_to_one_part_whole():
    texts = [" ".join(f"d{n}w{k}" for k in range(100)) for n in range(20)]
    source = deal([Document(text, "") for text in texts], samples=100)
    dealt = [row["text"] for rows in source.parts.values() for row in rows]
    assert sorted(dealt) == sorted(texts)


def test_each_text_file_of_a_collection_is_a_document(tmp_path):
    for n in range(10):
        (tmp_path / f"{n}.md").write_text(f"Letter {n}\n\nRegards")
    found = sources.read(pins.Pin("local", str(tmp_path)), Source(source="d"), documents=True)
    assert [item.text for item in found] == [f"Letter {n}\n\nRegards" for n in range(10)]


@pytest.mark.parametrize("functions", [12, 400])
def test_lines_that_recur_by_nature_stay_in_the_text(functions):
    check = "    if not account.may_do_this_today():\n        raise PermissionError('ask first')\n"
    text = "".join(f"def f{n}(account):\n{check}    return {n}\n\n" for n in range(functions))
    source = deal(
        text.splitlines(True), samples=functions // 4, validation_samples=1, test_samples=1
    )
    assert not source.dropped
    assert all(row["text"] in text for rows in source.parts.values() for row in rows)


def test_a_text_that_is_copied_many_times_is_not_more_text():
    lines = [f"This is sentence number {n} of a rather dull text.\n" for n in range(23)]
    with pytest.raises(UserError, match="a held-out one has the same text"):
        deal(lines * 50, seqlen=64, samples=2, validation_samples=1, test_samples=1)


def test_all_of_a_large_source_can_be_drawn(monkeypatch):
    monkeypatch.setattr(splits, "_SAMPLE_CHARS", 5000)
    chats = [chat(str(n), "Yes.") for n in range(2000)]
    few, many = deal(chats, samples=20), deal(random.Random(0).sample(chats, 2000), 1, samples=1984)
    for rows in few.parts.values():
        assert max(int(row["messages"][0]["content"]) for row in rows) > 1000
    assert all(few.parts[part] == many.parts[part] for part in ("test", "validation"))


@pytest.mark.parametrize("kind", ["self", "chats", "text"])
def test_no_source_trains_on_an_evaluation_prompt(project, kind):
    reported = prompt_files.read(Path("data/eval_prompts.txt"))[-40:]  # beyond wwb.samples
    asked = [*(f" {prompt.upper()}" for prompt in reported), *(f"Topic {n}" for n in range(12))]
    rows = {
        "self": [{"prompt": prompt} for prompt in asked],
        "chats": [{"prompt": prompt, "completion": "Yes."} for prompt in asked],
        "text": [{"text": f"{prompt}\n{'Yes. ' * 200}"} for prompt in asked],
    }
    tiny.write_jsonl("d.jsonl", rows[kind])
    project.set({"data.source": "self" if kind == "self" else "d.jsonl", "data.prompts": "d.jsonl"})
    project.set({"data.samples": 4, "data.seqlen": 96, "finetune.objective": "sft"})
    project.run("resolve", "preflight", "tokenize")
    for part in splits.PARTS:
        dealt = list(corpus.read(Path("out/corpus"), part))
        assert dealt and all("Topic" in str(row) for row in dealt)


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """Stores shards of Parquet, which the real `datasets` then streams as a set on the hub."""
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, config, revision, **more: load(str(tmp_path), **more)
    )

    def store(*shards):
        for number, rows in enumerate(shards):
            table = pyarrow.Table.from_pylist(rows)
            parquet.write_table(table, tmp_path / f"train-{number}.parquet", row_group_size=10)
        return pins.Pin("hub", "maker/set", "a" * 40)

    return store


@pytest.mark.parametrize("documents", [False, True])
def test_a_hub_set_with_text_beside_messages_is_read_as_conversations(on_hub, documents):
    turns = chat("Why?", "So.").messages
    pin = on_hub([{"text": "[INST] Why? [/INST] So.", "messages": turns}])
    assert [item.messages for item in sources.read(pin, Source(source="d"), documents)] == [turns]
    assert list(sources.read(pin, Source(source="d", format="text"))) == [
        "[INST] Why? [/INST] So.\n"
    ]


def test_a_huge_hub_set_is_read_from_each_shard(on_hub):
    pin = on_hub(*([{"text": f"{shard} {n:03}"} for n in range(100)] for shard in "abc"))
    found = hub_rows.read(pin, Source(source="d"), limit=15 * len("{'text': 'a 000'}"))
    assert sorted(row["text"][0] for _, row in found) == sorted("abc" * 5)


def test_nothing_reads_ahead_once_a_stream_is_left(on_hub, monkeypatch):
    """A read that is still going on when the interpreter ends aborts the process."""
    reading, load = [], datasets.load_dataset

    class Slow(io.FileIO):
        def read(self, size=-1):
            reading.append(size)
            time.sleep(0.3)
            reading.pop()
            return super().read(size)

    def load_slowly(*given, **options):
        rows = load(*given, **options)
        module = sys.modules["datasets.packaged_modules.parquet.parquet"]
        monkeypatch.setattr(module, "open", Slow)
        return rows

    pin = on_hub([{"text": random.Random(n).randbytes(500).hex()} for n in range(300)])
    unbuffered = ParquetFragmentScanOptions(pre_buffer=False)  # as if the file were large
    slowly = partial(load_slowly, fragment_scan_options=unbuffered)
    monkeypatch.setattr(datasets, "load_dataset", slowly)
    assert len(list(hub_rows.read(pin, Source(source="d"), limit=15_000))) == 15
    time.sleep(0.05)
    assert not reading
