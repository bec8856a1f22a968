"""Writes tools and reasoning into the messages' text, for a template that has no place for them.

The tags are those that Hermes and Qwen made usual.
"""

import re

from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering, tool_lists
from stages.core.data.rendering import STAND_IN, Tools, UnusableError
from stages.core.data.turns import REASONING, Message, Note, dumped

END_OF_THOUGHT = "</think>"


def fitted(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: Tools, note: Note
) -> tuple[list[Message], Tools]:
    """Returns the conversation with only such fields as the template reads."""
    source = rendering.source(tokenizer)
    tools = [tool_lists.canonical(tool, source) for tool in tools]
    if tools and not tool_lists.takes_tools(source):
        note("the chat template takes no tools, so they are listed in the system message")
        listed = "\n".join(["<tools>", *map(dumped, tools), "</tools>"])
        opening = [turn["content"] for turn in messages[:1] if turn["role"] == "system"]
        system = {"role": "system", "content": "\n\n".join([*opening, listed])}
        messages, tools = [system, *messages[len(opening) :]], ()
    if any("tool_calls" in turn for turn in messages) and "tool_calls" not in source:
        note("the chat template takes no tool calls, so they are written in <tool_call> tags")
        messages = [_calls_as_text(turn) for turn in messages]
    if any(turn["role"] == "tool" for turn in messages) and not _shows_results(
        tokenizer, messages, tools
    ):
        note("the chat template takes no tools' results, so they are the user's turns")
        messages = _results_as_text(messages)
    reads_thoughts = re.search(rf"""[.'"]({"|".join(REASONING)})\b""", source)
    if any("reasoning_content" in turn for turn in messages) and not reads_thoughts:
        note("the chat template takes no reasoning, so it is written in <think> tags")
        messages = [thought_as_text(turn) for turn in messages]
    return messages, tools


def thought_as_text(message: Message) -> Message:
    """Returns the message with its reasoning, if it has any, at the start of its content."""
    rest = dict(message)
    if thought := rest.pop("reasoning_content", None):
        rest["content"] = f"<think>\n{thought.strip()}\n{END_OF_THOUGHT}\n\n{rest['content']}"
    return rest


def _calls_as_text(message: Message) -> Message:
    rest = dict(message)
    calls = (dumped(call["function"]) for call in rest.pop("tool_calls", ()))
    parts = [rest["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, parts))}


def _shows_results(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: Tools
) -> bool:
    source = rendering.source(tokenizer)
    marked = [turn | {"content": STAND_IN} if turn["role"] == "tool" else turn for turn in messages]
    try:
        return bool(source) and STAND_IN in rendering.render(tokenizer, marked, tools)
    except UnusableError:  # One that knows tools has another reason, which the user should see.
        return "tool_calls" in source


def _results_as_text(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for before, turn in zip([{"role": ""}, *messages], messages, strict=False):
        if turn["role"] != "tool":
            turns.append(turn)
            continue
        earlier = [turns.pop()["content"]] if before["role"] == "tool" else []
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        turns.append({"role": "user", "content": "\n".join([*earlier, result])})
    return turns
