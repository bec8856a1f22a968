"""Reasoning, tools, weights and documents, from the row to the scored tokens."""

import json
from functools import cache
from pathlib import Path

import pytest
import tiny
from runs import STAGES

from stages.core.data import chat_template, examples, sequences, tokenization
from stages.core.data.sequences import packed, tokenized

TOOLS = [{"type": "function", "function": {"name": "add", "description": "", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
# It keeps only the last turn's reasoning, and ends a call with a token of its own.
THINKING = (
    "{% if tools %}<s>system\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]"
    "{% endfor %}{{ '<call>' if m.tool_calls else '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CUTTING = tiny.TEMPLATE.replace("message['content']", "message['content'].split('</think>')[-1]")


@cache
def tokenizer_with(template):
    made = tiny.tokenizer(template)
    made.add_tokens(["<call>"], special_tokens=True)
    return made


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def shown(template, *messages, tools=()):
    """Returns the text with its scored tokens marked, and the notes."""
    tokenizer, notes = tokenizer_with(template), []
    example = chat_template.encode(tokenizer, list(messages), 999, [], tools, notes.append)
    return sequences.for_terminal(sequences.preview(tokenizer, example)), " ".join(notes)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_reply_with_no_weight_is_context(template):
    text, notes = shown(template, user("A"), reply("Bad", weight=0), user("B"), reply("Good"))
    assert "Bad</s>" in text.partition("⟦")[0] and text.count("⟦") == 1
    assert "⟦Good</s>⟧" in text.replace("⟦\n", "⟦") and not notes


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_the_template_gets_the_reasoning_under_its_own_name(field):
    template = THINKING.replace("reasoning_content", field)
    assert shown(template, user("A"), reply("B", reasoning_content="hm")) == (
        "<s>user\nA</s><s>assistant\n⟦<think>hm</think>B</s>⟧",
        "",
    )


@pytest.mark.parametrize("template", [tiny.TEMPLATE, CUTTING, None])
@pytest.mark.parametrize(
    "last", [reply("B", reasoning_content="hm"), reply("<think>\nhm\n</think>\n\nB")]
)
def test_reasoning_is_learnt_whatever_the_template_makes_of_it(template, last):
    text, notes = shown(template, user("A"), last)
    assert "⟦<think>\nhm\n</think>\n\nB</s>⟧" in text.replace("⟦\n", "⟦")
    assert ("is put back" in notes) == (template == CUTTING)


@pytest.mark.parametrize("template", [THINKING, CUTTING])
def test_an_earlier_turns_reasoning_is_not_dropped_silently(template):
    turns = user("A"), reply("B", reasoning_content="early"), user("C"), reply("D")
    text, notes = shown(template, *turns)
    assert "early" not in text and "B</s>⟧" in text and "earlier turn's reasoning" in notes


USING = user("Sum?"), reply("", tool_calls=[CALL]), {"role": "tool", "content": "1"}, reply("One")


def test_tool_calls_are_learnt_and_results_are_not():
    assert shown(THINKING, *USING, tools=TOOLS) == (
        f"<s>system\n{json.dumps(TOOLS)}</s><s>user\nSum?</s>"
        '<s>assistant\n⟦[add{"a": 1}]<call>⟧<s>tool\n1</s><s>assistant\n⟦<think></think>One</s>⟧',
        "",
    )


def test_a_template_that_joins_arguments_as_text_and_has_no_header():
    template = (
        "{% for m in messages %}{% if m.role != 'assistant' %}[{{ m.content }}]{% else %}"
        "{% for c in m.tool_calls %}{{ 'CALL ' + c.function.name + c.function.arguments }}"
        "{% endfor %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert shown(template, *USING)[0] == '[Sum?]⟦CALL add{"a": 1}</s>⟧[1]⟦One</s>⟧'


NO_TOOL_ROLE = "{{ raise_exception('no') if 'tool' in messages | map(attribute='role') }}"


@pytest.mark.parametrize("template", [tiny.TEMPLATE, NO_TOOL_ROLE + tiny.TEMPLATE, None])
def test_tools_are_spelled_out_for_a_template_without_them(template):
    text, notes = shown(template, *USING, tools=TOOLS)
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in text
    assert f"⟦<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call></s>⟧" in text.replace(
        "⟦\n", "⟦"
    )
    assert ("<tool_response>\n1\n" in text) == (template != tiny.TEMPLATE)
    assert "takes no tools," in notes and "takes no tool calls" in notes


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_special_tokens_in_a_row_are_not_doubled(template):
    assert shown(template, user("<s>A"), reply("B</s>\n")) == shown(template, user("A"), reply("B"))


def decoded(part="train"):
    tokenizer = tiny.tokenizer()
    return [tokenizer.decode(one.tokens) for one in examples.read(Path("out/tokens"), part)]


@pytest.mark.parametrize("form", ["{}", "{}\n", "<s>{}</s>", "<s><s>{}</s></s>\n"])
def test_with_sft_each_row_of_text_is_a_document(project, tmp_path, form):
    tiny.model().save_pretrained(tmp_path / "m")
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(tmp_path / "m")
    shared = "This long line closes every one of the letters."
    tiny.write_jsonl("d.jsonl", [{"text": form.format(f"No. {n}\n{shared}")} for n in range(99)])
    project.set(
        {"model": str(tmp_path / "m"), "data.source": "d.jsonl", "finetune.objective": "sft"}
    )
    project.run("resolve", "preflight", "tokenize")
    found = decoded()
    assert len(found) == 24 and all(one.rfind("<s>") == 0 for one in found)
    documents = "".join(found).replace("<s>", "").split("</s>")[:-1]
    assert len(documents) > 20 and {one.partition("\n")[2] for one in documents} == {shared}


def test_text_that_brings_its_own_bos_gets_no_second():
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_bos_token = True
    first = next(packed([tokenized(tokenizer, 8, {"text": "<s><s>" + "Why? " * 9})], 8, [0]))
    assert len(first.tokens) == 8 and first.tokens.tolist().count(0) == 1
    assert tokenization.encode_prompt(tokenizer, "<s>Why?").count(0) == 1


def test_options_and_the_date_reach_the_template_and_the_run_shows_it(project, tmp_path, capsys):
    opening = "{{ strftime_now('%d %b %Y') }}{{ ' quick' if enable_thinking is false }}"
    tiny.model().save_pretrained(tmp_path / "m")
    tiny.tokenizer(opening + tiny.TEMPLATE).save_pretrained(tmp_path / "m")
    tiny.write_jsonl(
        "d.jsonl", [{"question": f"No. {n}", "answer": "<b>", "thinking": "hm"} for n in range(40)]
    )
    project.set({"model": str(tmp_path / "m"), "data.source": "d.jsonl", "data.seqlen": 99})
    project.set({"chat.options": {"enable_thinking": False}, "chat.date": "2020-02-03"})
    project.set({"export.formats": ["compressed-tensors"], "wwb.samples": 0, "finetune.epochs": 0})
    project.run(*STAGES)
    openings = {one.partition("<s>")[0] for one in decoded() + decoded("test")}
    assert openings == {"03 Feb 2020 quick"}
    said, page = capsys.readouterr().out, project.read("out/report.html").decode()
    assert "⟦<think>\nhm\n</think>\n\n<b></s>⟧" in said
    assert "&lt;b&gt;&lt;/s&gt;</mark>" in page
    assert all(
        "n 32 conversations, the chat template takes no reasoning" in one for one in (said, page)
    )
