"""One reply against the expected one, in the form of any chat template."""

import csv
import json
import random
from functools import partial

import pytest
import tiny

from stages.core.data import requests
from stages.core.errors import UserError
from stages.core.evaluation import gates, grading, reply_forms, task_scores
from stages.core.pipeline.settings import Params
from stages.core.report import task_results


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
    rows = [
        {"messages": asked, "reply": reply, "written": reply["content"] or "?"}
        for reply in messages
    ]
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


def test_the_templates_own_text_is_right_unless_it_has_lost_a_call():
    def score(written, *calls):
        reply = {"content": "", "tool_calls": [{"function": call} for call in calls]}
        task = grading.task(
            [{"messages": [], "reply": reply, "written": written}], form_of("llama")
        )
        return task.grade_all([written])[0].score

    assert score("PLEASE get.time", PING) == 1
    assert score(FAMILIES["llama"]([PING]), PING, MOVE) == 0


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


def model(task, given):
    grades = task.grade_all(given)
    return task_results.Graded(grades, task_scores.of_model(grades, []))


def verdict_on(task, given):
    """The tuned float model replies as the export does, and the original says nothing of use."""
    export, original = model(task, given), model(task, ["Hello."] * len(given))
    notes = task_scores.described(task, task.grade_all(task.guesses()))
    base = task_results.Baselines(task, notes, {"original": original, "float": export})
    metrics = {"kl": 0, "top1": 1, "worst_kl": 0, "kl_by_kind": {"chat": 0}, "loss": 0}
    metrics |= {"size_mb": 1, "bits_per_weight": 4, "tuning": {"kept_epoch": 1}}
    metrics |= {"original": {"loss": 1}, "float": {}, "test_sequences": len(given)}
    p = Params(finetune={"objective": "sft"})
    judged = gates.apply(p, p.export.entries()[0], base.metrics_with(metrics, export))
    return export.scores, gates.described(judged)


def tickets(seed, with_ids, **layout):
    draw = random.Random(seed)
    rows = [{"team": draw.choice("abcde")} | ({"id": n} if with_ids else {}) for n in range(60)]
    return [json.dumps(row, **layout) for row in rows]


def test_the_same_rows_with_sorted_keys_and_no_spaces_get_the_same_scores():
    given = tickets(0, True)[:50] + tickets(1, True)[50:]
    compact = tickets(0, True, sort_keys=True, separators=(",", ":"))
    scores, verdict = verdict_on(task_of(*compact), given)
    assert (scores, verdict) == verdict_on(task_of(*tickets(0, True)), given)
    assert verdict["passed"] and 50 / 60 <= scores["task_score"] < 1


@pytest.mark.parametrize("with_ids", [False, True])
def test_random_labels_in_json_fail_with_the_reason(with_ids):
    task = task_of(*tickets(0, with_ids))
    scores, verdict = verdict_on(task, tickets(1, with_ids))
    assert scores["task"]["valid"] == 1 and not verdict["passed"]
    assert "Right field team, against guessing is" in verdict["sentence"]
    assert "always giving the commonest" in verdict["advice"][0]
    (confusion,) = task_results.confusions(task, model(task, tickets(1, with_ids)))
    assert sum(int(cell or 0) for row in confusion["table"][1:] for cell in row[1:]) == 60


def test_no_cell_of_the_table_is_a_formula(tmp_path):
    texts = ["=1+1", "@a", "-2", 'a,"b"\nc', "é\0"]
    task = task_of(*texts)
    base = task_results.Baselines(task, {}, {"original": model(task, texts[::-1])})
    task_results.write_table(file := tmp_path / "replies.csv", base, {"gguf": model(task, texts)})
    with file.open(encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table))
    cells = ["'=1+1", "'@a", "'-2", 'a,"b"\nc', "é\ufffd"]
    assert [row["expected"] for row in rows] == [row["gguf_reply"] for row in rows] == cells
    assert [row["original_score"] for row in rows] == ["0", "0", "1", "0", "0"]


CHANNELS = (
    "{% for turn in messages %}<s>{{ turn.role }}{% if turn.tool_calls %}"
    "{% set call = turn.tool_calls[0].function %} to=functions.{{ call.name }}"
    "<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if turn.role == 'assistant' }}<|message|>"
    "{{ turn.content }}</s>{% endif %}{% endfor %}{{ '<s>assistant' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("template", "family"), [(CHANNELS, "gpt-oss"), (tiny.TEMPLATE, "hermes"), (None, "hermes")]
)
def test_the_form_is_derived_from_a_tokenizers_template(template, family):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|call|>"], special_tokens=True)
    write = partial(requests.written, tokenizer, reply_forms.TOOLS)
    form = reply_forms.derive(write)
    assert form.read(FAMILIES[family]([MOVE])).calls == [MOVE]
    assert form.read(write({"role": "assistant", "content": "Yes."})).content == "Yes."
