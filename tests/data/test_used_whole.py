"""What `auto` takes of the user's data, small files, and the user's own held-out parts."""

import re
from pathlib import Path

import pytest
import tiny

from stages.core.data import corpus, examples, sizes
from stages.core.data.readers import prompt_files
from stages.core.data.settings import Need
from stages.core.model import loading
from stages.core.pipeline import artifacts, keys, pins
from stages.core.pipeline.settings import Params

SFT = {"finetune.objective": "sft"}
GPTQ = {"compress.init": "gptq", "compress.calibration_samples": 8}


def chats(name, numbers, reply="Yes."):
    Path(name).parent.mkdir(exist_ok=True)
    tiny.write_jsonl(name, [{"prompt": f"Topic {n}", "completion": reply} for n in numbers])


def dealt(project, values):
    project.run("resolve", "preflight")
    project.set({"data.source": "d.jsonl", "data.samples": "auto", "data.seqlen": "auto"} | values)
    project.run("resolve", "tokenize")
    return [examples.read(Path("out/tokens"), part) for part in ("train", "validation", "test")]


def topics(part, source=0):
    rows = corpus.read(Path("out/corpus"), part, source)
    return [int(row["messages"][0]["content"].split()[1]) for row in rows]


def config():
    return loading.load_config(pins.fetch(pins.read(Path("out/pins/model.json"))))


def test_sft_takes_every_row_of_each_source_and_whole_conversations(project, capsys):
    chats("a.jsonl", range(150))
    chats("b.jsonl", range(200, 210), "Long. " * 30)
    train, validation, test = dealt(project, SFT | {"data.source": ["a.jsonl", "b.jsonl"]})
    assert len(train) + len(validation) + len(test) == 160
    manifest = artifacts.read_manifest(Path("out/tokens"))
    assert max(len(example.tokens) for example in train) > manifest["window"]
    assert manifest["window"] == sizes.of(config()).window and not manifest["remarks"]
    assert f"data.samples: auto is {len(train)} sequences" in capsys.readouterr().out


def test_a_conversation_is_cut_at_the_context_that_preflight_found(project):
    chats("d.jsonl", range(5), "Long. " * 30)
    dealt(project, SFT)
    found = artifacts.read_manifest(Path("out/preflight"))
    artifacts.write_manifest(Path("out/preflight"), **found | {"context": 64})
    project.run("tokenize")
    assert {len(example.tokens) for example in examples.read(Path("out/tokens"), "train")} == {64}
    assert list(artifacts.read_manifest(Path("out/tokens"))["remarks"].values()) == [5]


def test_distilling_takes_real_tokens_to_calibrate_on_and_four_batches_more(project):
    chats("d.jsonl", range(1000, 1300))
    train, *_ = dealt(project, GPTQ)
    needed = 8 * sizes.of(config()).window
    assert train.offsets[-34] < needed <= train.offsets[-33]


def test_a_blend_keeps_its_weights_until_a_source_runs_out(project):
    for name, numbers in {"a": (1000, 1200), "b": (2000, 2200), "c": (3000, 3003)}.items():
        chats(f"{name}.jsonl", range(*numbers))
    blend = [{"source": "a.jsonl", "weight": 2}, "b.jsonl", "c.jsonl"]
    train, *_ = dealt(project, GPTQ | {"data.source": blend, "compress.init": "rtn"})
    first, second, third = (len(topics("train", source)) for source in range(3))
    assert abs(first - 2 * second) <= 2 and third == 1
    assert len(train.tokens) >= 2 * 8 * sizes.of(config()).window


@pytest.mark.parametrize("long", ["system", "prompts"])
def test_auto_leaves_room_for_the_answer_to_a_long_prompt(project, long):
    project.run("resolve", "preflight")
    answer, tokenizer, text = sizes.of(config()).answer, tiny.tokenizer(), ""
    while len(tokenizer.encode(text)) <= answer:
        text += "Be brief. "
    Path("p.txt").write_text("".join(f"{text * (long == 'prompts')}Topic {n}\n" for n in range(30)))
    project.set({"chat.system": text if long == "system" else None})
    values = {"data.source": "self", "data.prompts": "p.txt", "data.prose_share": 0}
    for part in dealt(project, GPTQ | values):
        assert min(len(example.tokens) for example in part) > answer
        assert max(example.scored.sum() for example in part) > answer // 4


def test_the_shipped_prompts_get_only_as_many_answers_as_tuning_needs(project):
    train, *_ = dealt(project, GPTQ | {"data.source": "self", "data.mix": "auto"})
    assert len(train) == 32
    answer = sizes.of(config()).answer
    for row in corpus.read(Path("out/corpus"), "train"):
        # A random model writes stray bytes, and the mark that replaces one takes three tokens.
        assert sum(row["scored"]) - 2 * row["completion"].count("\ufffd") <= answer


@pytest.mark.parametrize(
    ("values", "need"),
    [
        ({}, Need(32)),
        ({"teacher": {"model": "other"}}, Need(0, 1)),
        ({"data": {"mix": 0}}, Need(32, 1, 7)),
        ({"data": {"prompts": "mine.txt"}}, Need(32, 1, 7)),
        ({"data": {"source": "d.txt"}, "rotate": {"method": "learned"}}, Need(0, 2, 7)),
        ({"data": {"source": "d.txt", "samples": 5}}, Need(5)),
        ({"finetune": {"objective": "sft"}}, Need()),
    ],
)
def test_what_training_needs(values, need):
    assert Params(compress={"calibration_samples": 7}, **values).training_need == need


def test_the_mix_does_not_rerun_the_corpus_of_a_users_source():
    first, second = (Params(data={"source": "d.txt", "mix": mix}) for mix in ("auto", 0.5))
    assert keys.parameters("tokenize", first) == keys.parameters("tokenize", second)


@pytest.mark.parametrize(("rows", "counts"), [(3, [1, 1, 1]), (20, [15, 3, 2])])
def test_a_small_file_keeps_most_rows_for_training(project, rows, counts):
    chats("d.jsonl", range(rows))
    assert list(map(len, dealt(project, {"data.samples": 500}))) == counts


def test_a_short_text_gives_shorter_windows(project):
    Path("d.txt").write_text(text := " ".join(f"word{n}" for n in range(30)))
    train, *held_out = dealt(project, {"data.source": "d.txt"})
    assert all(1 < len(part.tokens) < len(train.tokens) / 2 for part in held_out)
    words = (
        re.findall(r"word\d+", tiny.tokenizer().decode(part.tokens)) for part in (train, *held_out)
    )
    assert sorted(word for part in words for word in part) == sorted(text.split())


def test_the_users_test_file_is_whole_and_never_trained_on(project):
    chats("d.jsonl", range(30))
    chats("t.jsonl", range(25, 45), "No.")
    dealt(project, SFT | {"data.test": "t.jsonl"})
    assert (topics("test"), topics("test", 1)) == ([], list(range(25, 45)))
    assert sorted(topics("train") + topics("validation")) == list(range(25))
    assert list(artifacts.read_manifest(Path("out/corpus"))["dropped"].values()) == [5]


def test_the_model_answers_no_prompt_of_the_test_file(project):
    chats("p.jsonl", range(10))
    chats("t.jsonl", range(6))
    values = {"data.source": "self", "data.prompts": "p.jsonl", "data.test": "t.jsonl"}
    assert list(map(len, dealt(project, SFT | values))) == [3, 1, 6]


def test_a_folder_brings_its_own_held_out_parts(project):
    for name, numbers in {"train": (0, 12), "dev": (20, 23), "test": (10, 21)}.items():
        chats(f"set/{name}.jsonl", range(*numbers))
    assert len(dealt(project, SFT | {"data.source": "set"})[2]) == 11
    assert sorted(topics("train")) == list(range(10)) and sorted(topics("validation")) == [21, 22]


@pytest.mark.parametrize(("content", "fault"), [(None, "does not exist"), ("", "is empty")])
def test_a_faulty_test_file_is_refused_first(project, content, fault):
    if content is not None:
        Path("t.txt").write_text(content)
    project.set({"data.test": "t.txt"})
    with pytest.raises(SystemExit, match=f"data.test: t.txt {fault}"):
        project.run("resolve")


def test_a_prompt_keeps_its_input(tmp_path):
    tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "Translate.", "input": "Hallo"}])
    assert prompt_files.read(tmp_path / "p.jsonl") == ["Translate.\n\nHallo"]
