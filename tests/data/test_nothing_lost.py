"""What users' files say reaches the conversation, or the run says that it does not."""

import datetime
import json

import datasets
import pytest
import spellings
import tiny

from stages.core.data.readers import prompt_files, sources
from stages.core.data.settings import Source
from stages.core.embedding import triplets
from stages.core.errors import UserError
from stages.core.pipeline import pins


def items(path, **options):
    return list(sources.read(pins.Pin("local", str(path)), Source(source=str(path), **options)))


def contents(path, **options):
    return [[turn["content"] for turn in one.messages] for one in items(path, **options)]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def one_row(tmp_path, row):
    tiny.write_jsonl(tmp_path / "d.jsonl", [row])
    return items(tmp_path / "d.jsonl")[0]


@pytest.mark.parametrize(
    "turn",
    [
        reply("4", reasoning_content="add"),
        reply("4", thinking="add"),
        reply("4", reasoning="add", reasoning_content="add"),
        reply([{"type": "thinking", "thinking": "add"}, {"type": "text", "text": "4"}]),
    ],
)
def test_reasoning_in_any_field(tmp_path, turn):
    found = one_row(tmp_path, {"messages": [user("2+2?"), turn]})
    assert found.messages[1] == reply("4", reasoning_content="add")


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": 0.0}, {"weight": "0"}, {"train": False}]
)
def test_a_reply_with_no_weight_in_every_spelling(tmp_path, mark):
    rows = [{"messages": [user("a"), reply("b", **mark), user("c"), reply("d")]}]
    for file in spellings.files(tmp_path, rows):
        assert [one.get("weight") for one in items(file)[0].messages] == [None, 0, None, None]


TOOL = {"name": "add", "parameters": {"type": "object", "minProperties": 2}}
ARGUMENTS = {"a": 1, "b": 2.5, "label": "3"}
CALL = {"type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}
SPELLED = {"name": "add", "arguments": json.dumps(ARGUMENTS)}


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (reply(None, tool_calls=[CALL]), {"role": "tool", "content": "3.5"}),
        (reply("", tool_calls=[{"function": SPELLED}]), {"role": "ipython", "content": 3.5}),
        ({"role": "assistant", "function_call": SPELLED}, {"role": "function", "content": "3.5"}),
        (
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            {"from": "observation", "value": "3.5"},
        ),
        (
            reply([{"type": "tool_use", "name": "add", "input": ARGUMENTS}]),
            user([{"type": "tool_result", "content": "3.5"}]),
        ),
    ],
)
@pytest.mark.parametrize("tools", [[TOOL], json.dumps([{"type": "function", "function": TOOL}])])
def test_tools_keep_their_numbers(tmp_path, call, result, tools):
    found = one_row(tmp_path, {"messages": [user("Sum?"), call, result], "tools": tools})
    assert found.messages[1:] == [reply("", tool_calls=[CALL]), {"role": "tool", "content": "3.5"}]
    assert found.tools == [{"type": "function", "function": TOOL}]


def test_calls_get_no_arguments_from_other_rows(tmp_path):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {k: 1}}} for k in "xy"]
    rows = [{"messages": [user("Go"), reply("", tool_calls=[one])]} for one in calls]
    for file in spellings.files(tmp_path, rows):
        if "gaps" in file.name or "semicolons" in file.name:  # They rename the arguments.
            continue
        assert [one.messages[1]["tool_calls"][0] for one in items(file)] == calls, file.name


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "Spain?", "output": "Madrid", "history": [["France?", "Paris"]]},
            ["France?", "Paris", "Spain?", "Madrid"],
        ),
        (
            {"context": "Born 1901.", "question": "When?", "answer": "1901"},
            ["Born 1901.\n\nWhen?", "1901"],
        ),
        (
            {"instruction": "When?", "context": "In May.", "response": "May"},
            ["In May.\n\nWhen?", "May"],
        ),
    ],
)
def test_history_and_context_precede_the_question_in_every_spelling(tmp_path, row, expected):
    for file in spellings.files(tmp_path, [row]):
        assert contents(file) == [expected], file.name


def test_what_is_not_used_is_named_once(tmp_path, capsys):
    turns = [user("a", mood="glad"), reply("b", weight=0.5)]
    tiny.write_jsonl(tmp_path / "d.jsonl", [{"messages": turns, "rating": 5, "empty": ""}] * 2)
    items(tmp_path / "d.jsonl")
    assert [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()] == [
        "the messages' field mood is not used",
        "a reply's weight counts as 1 unless it is 0",
        "the column rating is not used",
    ]


def test_text_wins_over_a_rarer_pair_of_columns(tmp_path):
    assert one_row(tmp_path, {"text": "t", "question": "q", "answer": "a"}) == "t\n"
    assert contents(tmp_path / "d.jsonl", format="question") == [["q", "a"]]


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("train.jsonl test.jsonl extra.jsonl", "train", "train.jsonl"),
        ("train.jsonl test.jsonl", "test", "test.jsonl"),
        ("d/train-0-of-2.jsonl d/train-1-of-2.jsonl d/dev-0.jsonl", "validation", "d/dev-0.jsonl"),
        ("Train/test_cases.jsonl val/a.jsonl", "train", "Train/test_cases.jsonl"),
        ("train_sft.jsonl train_gen.jsonl test_sft.jsonl", "train_sft", "train_sft.jsonl"),
        ("chats.jsonl test.jsonl", "train", "chats.jsonl"),
        ("chats_train.jsonl chats_test.jsonl", "train", "chats_train.jsonl"),
        ("dev_kit.json eye_test.json training_days.json", "train", None),
        ("test-0-of-1-9e1f.json train-0-of-1-a5.json", "test", "test-0-of-1-9e1f.json"),
        ("extra.jsonl train.jsonl latest.jsonl", "train", "extra.jsonl latest.jsonl train.jsonl"),
        ("evaluation.md leave.md training.md welcome.md", "train", None),
        ("evaluation.txt leave.txt training.txt", "train", None),
        ("bus.md test.md train.md", "train", None),
        ("dev/setup.md hr/leave.md testing/plan.md", "train", None),
        ("training.md evaluation.md", "train", "training.md"),
        ("train/a.md test/b.md notes.txt", "train", "train/a.md"),
        ("corpus.txt test.txt", "train", "corpus.txt"),
        ("wiki.train.raw wiki.valid.raw", "train", "wiki.train.raw"),
        ("how-to-test.md how-to-train.md", "train", "how-to-test.md how-to-train.md"),
    ],
)
def test_only_the_named_split_is_read_and_the_rest_is_named(
    tmp_path, capsys, names, split, expected
):
    expected = expected or names
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"text": name}) if "json" in name else name)
    assert "".join(items(tmp_path, split=split)).split() == expected.split()
    said = capsys.readouterr().out
    assert [n for n in names.split() if f" {n}" in said] == [
        n for n in names.split() if n not in expected.split()
    ]


def test_a_missing_split_is_refused(tmp_path):
    for name in ("valid.txt", "test.txt"):
        (tmp_path / name).write_text("text")
    with pytest.raises(UserError, match=r"no split train, only test, validation\. Set data\.split"):
        items(tmp_path)


def test_a_mixed_folder_is_read_whole_and_a_skipped_file_is_named(tmp_path, capsys):
    packed = spellings.ENCODINGS["zstd-frames"]('{"question": "a", "answer": "b"}')
    (tmp_path / "a.jsonl.zst").write_bytes(packed)
    header = ["question", "answer"]
    spellings.workbook(tmp_path / "b.xlsx", train=[header, ["c", "d"]], test=[header, ["e", "f"]])
    (tmp_path / "c.pdf").write_text("%PDF")
    assert contents(tmp_path) == [["a", "b"], ["c", "d"]]
    said = capsys.readouterr().out
    assert "no known kind of data: c.pdf" in said and "the sheets test" in said


def test_a_folder_from_save_to_disk(tmp_path):
    def part(name):
        return datasets.Dataset.from_list([{"messages": [user(name), reply(n)]} for n in "01"])

    datasets.DatasetDict(train=part("a"), test=part("b")).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(dict)  # It leaves a cache file.
    assert contents(tmp_path) == contents(tmp_path / "train") == [["a", "0"], ["a", "1"]]
    assert contents(tmp_path, split="test") == [["b", "0"], ["b", "1"]]


def test_a_workbooks_values_are_text_and_a_formula_needs_its_result(tmp_path):
    values = [1901, 0.1 + 0.2, datetime.date(2024, 2, 1), "a_x000D_\nb"]
    file = spellings.workbook(tmp_path / "d.xlsx", S=[["text"], *([one] for one in values)])
    assert "".join(items(file)) == "1901\n0.3\n2024-02-01\na\nb\n"
    for cell in ("=1+1", "#N/A"):
        with pytest.raises(UserError, match="sheet S, cell A2: the formula has no result"):
            items(spellings.workbook(file, S=[["text"], [cell]]))


@pytest.mark.parametrize(
    "negatives",
    [
        {"hard_negative": "c", "neg": "d"},
        {"negatives": ["c", "d"]},
        {"negative_1": "c", "negative_2": "d"},
    ],
)
def test_hard_negatives_in_every_spelling(tmp_path, negatives):
    for file in spellings.files(tmp_path, [{"anchor": "a", "positive": "b"} | negatives]):
        found = list(triplets.read(pins.Pin("local", str(file))))
        assert found == [("a", "b", "c"), ("a", "b", "d")], file.name


def test_conversations_and_contexts_as_prompts(tmp_path):
    for file in spellings.files(
        tmp_path, [{"messages": [user("a")]}, {"messages": [user("b"), reply("c")]}]
    ):
        assert prompt_files.read(file) == ["a", "b"], file.name
    tiny.write_jsonl(tmp_path / "p.jsonl", [{"context": "In May.", "question": "When?"}])
    assert prompt_files.read(tmp_path / "p.jsonl") == ["In May.\n\nWhen?"]
    with pytest.raises(UserError, match="Rename it"):
        prompt_files.read((tmp_path / "p.jsonl").rename(tmp_path / "p.txt"))


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"prompt": "Shorten.", "input": "A tale.", "response": "Tale"}, "Shorten.\n\nA tale."),
        ({"question": "Who?", "passage": "Ann came.", "answer": "Ann"}, "Ann came.\n\nWho?"),
    ],
)
def test_what_a_question_is_about_is_shown(tmp_path, row, asked):
    assert one_row(tmp_path, row).messages[0] == user(asked)


@pytest.mark.parametrize(
    "choices", [{"choices": ["Oak", "Tin"]}, {"A": "Oak", "B": "Tin"}, {"option_1": "Oak"}]
)
def test_choices_that_the_model_would_not_see_are_refused(tmp_path, choices):
    with pytest.raises(UserError, match=r"line 1: the model would not see.*data\.column"):
        one_row(tmp_path, {"question": "Which melts?", "answer": 1} | choices)
    assert contents(tmp_path / "d.jsonl", column=["question", "answer"]) == [["Which melts?", "1"]]


@pytest.mark.parametrize(
    ("name", "yes", "no"), [("label", True, False), ("label", 1, 0), ("weight", 0.5, 0.0)]
)
def test_a_rejected_row_is_left_out(tmp_path, name, yes, no):
    rows = [{"prompt": "1+1?", "completion": "2", name: mark} for mark in (yes, no)]
    tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    (tmp_path / "d.csv").write_text(spellings.table(rows, cell=lambda mark: str(mark).upper()))
    for file in tmp_path.iterdir():
        assert [chat.fault for chat in items(file)] == ["", f"their {name} says not to learn them"]


def test_replies_within_a_prompt_are_context(tmp_path):
    rows = [{"prompt": [user("1+1?"), reply("3"), user("No.")], "completion": [reply("2")]}]
    tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    (tmp_path / "d.csv").write_text(spellings.table(rows))
    for file in tmp_path.iterdir():
        assert items(file)[0].messages[1::2] == [reply("3", weight=0), reply("2")]


def test_a_reply_in_json_is_not_taken_for_messages(tmp_path):
    route = '[{"from": "Oslo", "to": "Bergen"}]'
    assert one_row(tmp_path, {"prompt": "Route?", "completion": route}).messages[1] == reply(route)


def test_sft_does_not_drop_the_label_beside_a_text(tmp_path):
    def documents(**options):
        source = Source(source="d", **options)
        return list(sources.read(pins.Pin("local", str(tmp_path / "d.csv")), source, True))

    (tmp_path / "d.csv").write_text("id,text,intent\n1,Where is it?,tracking\n")
    with pytest.raises(UserError, match=r"set data\.column to \[text, intent\]"):
        documents()
    assert documents(column=["text", "intent"])[0].messages[1] == reply("tracking")
    assert documents(format="text")[0].text == "Where is it?"
