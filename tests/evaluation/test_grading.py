"""One reply against the expected one, in the form of any chat template."""

import json

import pytest

from stages.core.errors import UserError
from stages.core.evaluation import grading, reply_forms


def pairs(call, pair, separator="", text="{}", other=json.dumps):
    arguments = call["arguments"].items()
    return separator.join(
        pair.format(key, text.format(value) if isinstance(value, str) else other(value))
        for key, value in arguments
    )


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(inner)}" for key, inner in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def each(write, separator="", around="{}"):
    return lambda calls: around.format(separator.join(map(write, calls)))


def alone(write):
    return lambda calls: None if calls[1:] else write(calls[0])


def in_json(call):
    return json.dumps(call["arguments"])


XML = "<parameter={}>\n{}\n</parameter>\n"
GLM = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
FAMILIES = {
    "hermes": each(lambda c: f"<tool_call>\n{json.dumps(c)}\n</tool_call>", "\n"),
    "llama": alone(lambda c: json.dumps({"name": c["name"], "parameters": c["arguments"]})),
    "mistral": each(lambda c: json.dumps(c | {"id": "a1b2c3d4e"}), ", ", "[TOOL_CALLS] [{}]"),
    "ministral": each(lambda c: f"[TOOL_CALLS]{c['name']}[ARGS]{in_json(c)}"),
    "granite": each(json.dumps, ", ", "<|tool_call|>[{}]"),
    "qwen3.5": each(
        lambda c: f"<tool_call>\n<function={c['name']}>\n{pairs(c, XML)}</function>\n</tool_call>",
        "\n",
        "<think>\n\n</think>\n\n{}",
    ),
    "gemma": each(lambda c: f"<|tool_call>call:{c['name']}{gemma(c['arguments'])}<tool_call|>"),
    "gpt-oss": alone(
        lambda c: f" to=functions.{c['name']}<|channel|>commentary json<|message|>{in_json(c)}"
    ),
    "glm": each(
        lambda c: f"\n<tool_call>{c['name']}\n{pairs(c, GLM)}</tool_call>", "", "<think></think>{}"
    ),
    "deepseek": each(
        lambda c: f"<call>function<sep>{c['name']}\n```json\n{in_json(c)}\n```<end>",
        "\n",
        "<calls>{}<calls_end>",
    ),
    "python": each(
        lambda c: f"{c['name']}({', '.join(f'{k}={v!r}' for k, v in c['arguments'].items())})",
        ", ",
        "<|tool_call_start|>[{}]<|tool_call_end|>",
    ),
}
MOVE = {"name": "move", "arguments": {"zip": "67915", "city": "St. John's, n=1", "n": 1}}
MOVE["arguments"] |= {"more": {"tags": ["a", "b:c"], "on": True}, "note": 'a "b"\nc\\d'}
PING = {"name": "get.time", "arguments": {}}


def form_of(family):
    def write(reply):
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        return FAMILIES[family](calls) if calls else reply["content"]

    return reply_forms.derive(write)


def task_of(*replies, form=None, scorer=None):
    messages = [
        {"content": reply}
        if isinstance(reply, str)
        else {"content": "", "tool_calls": [{"function": call} for call in reply]}
        for reply in replies
    ]
    asked = [{"role": "user", "content": "Well?"}]
    rows = [{"messages": asked, "reply": reply, "written": "?"} for reply in messages]
    return grading.task(rows, form or form_of("hermes"), scorer)


def changed(call, **arguments):
    return call | {"arguments": call["arguments"] | arguments}


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_compared_by_name_and_arguments_in_the_templates_form(family):
    write, form = FAMILIES[family], form_of(family)

    def graded(text, *expected):
        return task_of(expected, form=form).grade_all([text])[0]

    backwards = MOVE | {"arguments": dict(reversed(MOVE["arguments"].items()))}
    assert graded(write([backwards]), MOVE).score == graded(write([PING]), PING).score == 1
    assert graded(f"<think>{write([PING])}</think>{write([MOVE])}", MOVE).score == 1
    wrong = graded(write([changed(MOVE, zip="67916")]), MOVE)
    assert (wrong.score, wrong.valid, wrong.tool) == (0, True, True)
    assert [name for name, is_right in wrong.fields.items() if not is_right] == ["zip"]
    other = graded(write([MOVE | {"name": "track"}]), MOVE)
    assert (other.score, other.tool, other.label) == (0, False, "track")
    assert graded(write([changed(MOVE, extra=2)]), MOVE).score == 0
    assert not graded(write([MOVE])[:-2], MOVE).valid and not graded("Hello.", MOVE).valid
    assert form.read("It is [1, 2].\nSo there.") == reply_forms.Reply("It is [1, 2].\nSo there.")
    if several := write([PING, MOVE, changed(MOVE, n=2), PING]):
        assert graded(several, MOVE, PING, PING, changed(MOVE, n=2)).score == 1
        assert graded(several, MOVE, PING).score == 0


def test_gpt_oss_may_name_its_channel_first():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        "to=functions.get.time <|constrain|>json<|message|>{}"
    )
    assert form_of("gpt-oss").read(text).calls == [PING]


def test_a_servers_calls_are_scored_alike():
    def served(arguments):
        return {"content": None, "tool_calls": [{"function": MOVE | {"arguments": arguments}}]}

    as_text = {"content": FAMILIES["hermes"]([MOVE])}
    given = [served(in_json(MOVE)), served(MOVE["arguments"]), as_text, served("{"), {}]
    grades = task_of(*[[MOVE]] * 5).grade_all(given)
    assert [(grade.score, grade.valid) for grade in grades] == [(1, True)] * 3 + [(0, False)] * 2
    assert grades[0].value == grades[2].value


@pytest.mark.parametrize(
    ("given", "score", "valid"),
    [
        ('{"on":true,"n":2.0,"id":"7"}', 1, True),
        ('{"id": 7, "n": 2, "on": true}', 0, True),
        ('{"id": "7", "n": 2, "on": 1}', 0, True),
        ('```json\n{"id": "7", "n": 2, "on": true}\n```', 0, False),
        ('{"id": "7", "n": NaN, "on": true}', 0, False),
        ("[" * 5000, 0, False),
    ],
)
def test_json_is_compared_as_a_value(given, score, valid):
    (grade,) = task_of('{"id": "7", "n": 2, "on": true}').grade_all([given])
    assert (grade.score, grade.valid) == (score, valid)


def test_each_row_of_a_mixed_file_is_scored_by_its_kind():
    long = "The parcel left our warehouse on Monday, and should reach you within three days. "
    hermes = FAMILIES["hermes"]([PING])
    task = task_of("yes", "```json\n[1]\n```", [PING], hermes, long, 2 * long)
    kinds = ["short answers", "JSON", "tool calls", "tool calls", "free text", "free text"]
    assert [case.kind for case in task.cases] == kinds
    given = ["Yes", "[ 1 ]", hermes, hermes, "It is on its way.", hermes]
    grades = task.grade_all(given, [None] * 4 + [0.7, 0.7])
    assert [grade.score for grade in grades] == [0, 1, 1, 1, 0.7, 0]


def test_the_users_function_replaces_the_score(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def score(reply, expected, messages):\n"
        "    return reply.lower() == expected and messages[0]['content'] == 'Well?'\n"
    )
    task = task_of("yes", "no", scorer=grading.load_scorer(f"{file}:score"))
    assert [(g.score, g.matches) for g in task.grade_all(["Yes", "Yes"])] == [
        (1, False),
        (0, False),
    ]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def score(:", "cannot be run .SyntaxError"),
        ("def other(reply, expected): ...", "has no function score"),
        ("def score(reply): ...", r"Make it take \(reply, expected\)"),
        (
            "def score(reply, expected): return int(reply)",
            "raised ValueError.* for the reply 'Yes'",
        ),
        ("def score(reply, expected): return 90", "returned 90"),
        ("def score(reply, expected): pass", "returned None"),
    ],
)
def test_a_fault_in_the_users_function_is_named(tmp_path, source, said):
    (file := tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=said):
        task_of("yes", scorer=grading.load_scorer(f"{file}:score")).grade_all(["Yes"])
