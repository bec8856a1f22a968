"""Label masks, the dealing of conversations and blends, and the `sft` objective."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from students import CPU, assert_same, gradients, student_and_task

from stages.core.data import batches, chat_template, examples, rendering, reply_spans, tokenization
from stages.core.data.corpus import read
from stages.core.data.readers import quotas
from stages.core.quant.settings import Compress
from stages.core.train import chunked_loss, loop
from stages.core.train.objectives import CrossEntropy, TokenObjective

EACH = "{% for m in messages %}"
# Each template, and what it makes of a reply that is to be learnt.
TEMPLATES = {
    "chatml": (tiny.TEMPLATE, "{}</s>"),
    "trimming": (EACH + "<s>{{ m.role }}\n{{ m.content | trim }}</s>{% endfor %}", "{}</s>"),
    "no system role": (
        EACH + "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "<s>{{ m.content }}</s>{% endfor %}",
        "{}</s>",
    ),
    "last turn differs": (
        EACH + "<s>{% if loop.last %}(thinking)\n{% endif %}{{ m.content }}</s>\n{% endfor %}<s>",
        "{}</s>",
    ),
    "no special token": (EACH + "{{ m.role }}:\n{{ m.content }}\n##\n{% endfor %}", "{}\n##\n"),
    "none": (None, "{}</s>"),
}
tokenizer_with = cache(tiny.tokenizer)
# Replies often repeat the prompt or the template's own words.
CONTENT = st.lists(st.sampled_from(["é", "\n", "Why", "assistant", "user", "?"]), max_size=5).map(
    "".join
)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def encode(tokenizer, messages, seqlen=999):
    return chat_template.encode(tokenizer, messages, seqlen, tokenization.bos_prefix(tokenizer))


def learnt(tokenizer, example):
    return tokenizer.decode(example.tokens[1:][example.scored[:-1]])


@pytest.mark.parametrize("name", TEMPLATES)
@given(st.lists(st.tuples(CONTENT, CONTENT), min_size=1, max_size=3), CONTENT, st.integers(2, 60))
def test_exactly_the_replies_and_their_ends_are_learnt(name, exchanges, system, seqlen):
    template, ending = TEMPLATES[name]
    tokenizer = tokenizer_with(template)
    contents = [text for asked, reply in exchanges for text in (f"{asked}?", f"{reply}!\n")]
    messages = chat(*contents, system=system)
    whole = encode(tokenizer, messages)
    replies = [reply.strip() if name == "trimming" else reply for reply in contents[1::2]]
    if name == "none":  # A served prompt lacks the line break before the reply.
        replies = ["\n" + reply.removeprefix("\n") for reply in replies]
    assert learnt(tokenizer, whole) == "".join(map(ending.format, replies))
    if name not in ("none", "no system role"):
        assert whole.tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]

    if whole.scored[: seqlen - 1].any():
        cut = encode(tokenizer, messages, seqlen)
        assert cut.tokens.tolist() == whole.tokens[:seqlen].tolist()
        assert cut.scored.tolist() == [*whole.scored[: len(cut.tokens) - 1], False]
    else:
        with pytest.raises(chat_template.UnusableError, match="no reply begins"):
            encode(tokenizer, messages, seqlen)


def test_a_token_that_spans_the_header_and_the_reply_is_learnt():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["\n\n"])
    assert learnt(tokenizer, encode(tokenizer, chat("Why?", "\nSo."))) == "\n\nSo.</s>"


def test_an_empty_thought_that_the_prompt_lacks_is_learnt():
    thought = "{{ '<think></think>' if message['role'] == 'assistant' }}{{ message['content'] }}"
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("{{ message['content'] }}", thought))
    assert learnt(tokenizer, encode(tokenizer, chat("A", "B"))) == "<think></think>B</s>"


def test_a_reply_that_the_template_rewrites_is_found():
    tokenizer = tiny.tokenizer(EACH + "<s>{{ m.content.split('|')[-1] }}</s>{% endfor %}")
    assert learnt(tokenizer, encode(tokenizer, chat("A", "hm|B", "C", "D"))) == "B</s>D</s>"


@pytest.mark.parametrize("pad", [None, "</s>"])
def test_a_bos_of_zero_opens_the_text_whatever_the_pad_token(pad):
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_bos_token, tokenizer.pad_token = True, pad
    made = encode(tokenizer, chat("Why?", "So.", "And?"))
    assert made.tokens[0] == 0 and tokenizer.decode(made.tokens) == "<s>Why?\nSo.</s>"
    assert learnt(tokenizer, made) == "\nSo.</s>"


def test_a_tokenizer_without_offsets_gives_the_same(monkeypatch):
    tokenizer, messages = tiny.tokenizer(), chat("Why?", "So.", "And?", "Well.")
    expected = encode(tokenizer, messages)
    monkeypatch.setattr(type(tokenizer), "is_fast", False)
    found = encode(tokenizer, messages)
    assert (found.tokens == expected.tokens).all() and (found.scored == expected.scored).all()


def corpus(project, values):
    project.set({"data.seqlen": 128} | values)
    project.run("resolve", "preflight", "corpus", "tokenize")
    return {part: list(read(Path("out/corpus"), part)) for part in quotas.PARTS}


def test_conversations_with_one_first_prompt_go_to_one_part(project):
    trees = [chat(f"Topic {i % 20}", f"Reply {i}") for i in range(60)]
    tiny.write_jsonl("d.jsonl", [{"messages": one} for one in trees])
    first = corpus(project, {"data.source": "d.jsonl"})
    assert [len(part) for part in first.values()] == [4, 4, 24]
    topics = [{row["messages"][0]["content"] for row in part} for part in first.values()]
    assert len(set.union(*topics)) == sum(map(len, topics))

    tiny.write_jsonl("d.jsonl", [{"messages": one} for one in trees[::-1]])
    other = corpus(project, {"seed": 1, "data.samples": 30})
    assert (other["test"], other["validation"]) == (first["test"], first["validation"])


def test_a_conversation_is_tokenized_once_and_the_template_probed_once(project, monkeypatch):
    tiny.write_jsonl("d.jsonl", [{"messages": chat(f"Topic {i}", "Yes.")} for i in range(32)])
    project.set({"data.source": "d.jsonl"})
    project.run("resolve", "preflight")
    rendered, render = [], rendering.render

    def counted(tokenizer, messages, *rest, **named):
        rendered.append(messages)
        return render(tokenizer, messages, *rest, **named)

    for module in (rendering, reply_spans):
        monkeypatch.setattr(module, "render", counted)
    project.run("corpus", "tokenize")
    assert sum(turns[-1]["content"] == "Yes." for turns in rendered) == 32
    assert sum(turns[0]["content"] == "Hello" for turns in rendered) <= 6


def test_rows_with_nothing_to_learn_are_counted_and_replaced(project, capsys):
    good = [chat(f"Topic {i}", "Yes.") for i in range(32)]
    bad = [chat("Why? " * 200, "So."), chat("Alone"), chat("Blank", " "), good[0]]
    bad.append(chat("", "To what?"))
    bad.append(chat([{"type": "image", "url": "cat.png"}], "A cat."))
    tiny.write_jsonl("d.jsonl", [{"messages": one} for one in good + bad])
    corpus(project, {"data.source": "d.jsonl", "data.samples": 99})
    printed = capsys.readouterr().out
    for count, reason in [(2, "they have no reply"), (1, "they hold images"), (1, "they repeat")]:
        assert f"{count} conversations are left out, since {reason}" in printed
    assert "since their prompt is empty" in printed
    assert "within data.seqlen (d.jsonl, line 33" in printed
    assert sum(len(examples.read(Path("out/tokens"), part)) for part in quotas.PARTS) == 32
    assert sum(json.loads(project.read("out/corpus/manifest.json"))["dropped"].values()) == 6


def test_a_blend_has_its_weights_from_its_first_sequences_on(project):
    tiny.write_jsonl("d.jsonl", [{"q": f"Topic {i}", "a": "Yes."} for i in range(40)])
    chatting = {"source": "d.jsonl", "weight": 2, "column": ["q", "a"]}
    corpus(project, {"data.source": ["data/selection_prompts.txt", chatting, "self"]})

    def kinds(part):
        made = examples.read(Path("out/tokens"), part)
        texts = (tokenizer_with().decode(one.tokens) for one in made)
        return "".join("c" if "Topic" in t else "s" if t.startswith("<s>") else "t" for t in texts)

    assert (kinds("train"), kinds("test")) == ("ctsc" * 6, "ctsc")


def test_no_source_trains_on_what_another_holds_out(project):
    for name in "ab":
        tiny.write_jsonl(
            f"{name}.jsonl", [{"prompt": f"T{i}", "completion": name} for i in range(24)]
        )
    corpus(project, {"data.source": ["a.jsonl", "b.jsonl"]})

    def prompts(part):
        found = (row for n in (0, 1) for row in read(Path("out/corpus"), part, n))
        return {row["messages"][0]["content"] for row in found}

    assert not prompts("train") & (prompts("test") | prompts("validation"))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(1, 999))
def test_shares_add_up_and_are_within_one_of_their_weights(weights, samples):
    counts = [share["train"] for share in quotas.shares({"train": samples}, weights)]
    assert sum(counts) == samples
    assert counts == pytest.approx([samples * one / sum(weights) for one in weights], abs=1)


@pytest.mark.parametrize("microbatch_size", [1, 2, 5])
def test_sft_equals_cross_entropy_on_full_logits(monkeypatch, microbatch_size):
    monkeypatch.setitem(chunked_loss.CHUNK_ELEMENTS, "cpu", 7 * tiny.VOCABULARY)
    data = tiny.random_examples([12, 30, 7, 19, 25], unscored=4)
    student, distilling = student_and_task(
        "gemma2", data, Compress(init="rtn", group_size=32, lora_rank=8)
    )
    task = TokenObjective(replace(data, predicting=True), CrossEntropy(distilling.objective.head))
    loss = loop.accumulate(student, task, range(5), microbatch_size)
    found = gradients(student)
    for quantizer in student.tuned.quantizers.values():
        quantizer.zero_grad()

    alone = [batches.collate(data, [index], CPU).tokens for index in range(5)]
    logits = torch.cat([student.model(tokens).logits[0, 4:-1] for tokens in alone])
    expected = torch.nn.functional.cross_entropy(logits, torch.cat([t[0, 5:] for t in alone]))
    expected.backward()
    student.backpropagate()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same(found, gradients(student))
