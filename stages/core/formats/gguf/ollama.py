"""The Modelfile with which Ollama prompts and decodes a GGUF file as it was scored.

Ollama ignores a file's settings for decoding, and its older versions run no Jinja. So the text that
the chat template puts around turns and tools is written out again, as a Go template. Newer versions
take the file's own template instead wherever that can do more, and it gives the same prompts.
"""

import copy
import itertools
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from stages.core.data import rendering, tokenization, tool_lists
from stages.core.data.turns import Message, dumped
from stages.core.formats import gguf
from stages.core.formats.gguf import architecture, vocabulary
from stages.core.model import generation_config

FILE = "Modelfile"
Frames = dict[tuple[str, str], str]  # the text between two kinds of parts, such as a user's turn

_TEXTS = {kind: f"\ue000{kind}\ue001" for kind in ("system", "user", "reply", "result")}
_CALL = {"name": "look_up", "arguments": {"word": "a"}}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
_TOOL = {
    "type": "function",
    "function": {"name": "look_up", "description": "Finds it", "parameters": _PARAMETERS},
}
_KINDS = {text: kind for kind, text in _TEXTS.items()}
_KINDS |= {dumped(_CALL): "call", dumped(_TOOL): "tool"}
# Between them, these chats have each kind of part after every kind that can come before it.
_PLAIN_CHATS = ["user", "user reply user"]
_CHATS = ["user call call result result reply call result call result reply user"]
_CHATS += ["user call result user", "user call result", *_PLAIN_CHATS]

# Each part is printed after the frame that lies between it and the `$last` one.
_PART = '{{ template "%(frames)s" (print $last " %(kind)s") }}{{ $last = "%(kind)s" }}'
_SYSTEM = "{{ if .System }}%(system)s{{ .System }}{{ end }}"
_TOOLS = (
    '{{ range .Tools }}%(tool)s{"type": "function", "function": '
    '{"name": {{ template "spaced" (json .Function.Name) }}, '
    '"description": {{ template "spaced" (json .Function.Description) }}, '
    '"parameters": {{ template "parameters" .Function.Parameters }}}}{{ end }}'
)
_TURNS = (
    '{{ range .Messages }}{{ if eq .Role "assistant" }}'
    "{{ if or .Content (not .ToolCalls) }}%(reply)s%(content)s{{ end }}"
    '{{ range .ToolCalls }}%(call)s{{ template "spaced" (print `{"name":` (json .Function.Name) '
    '`,"arguments":` (json .Function.Arguments) `}`) }}{{ end }}'
    '{{ else if eq .Role "tool" }}%(result)s{{ .Content }}'
    '{{ else if ne .Role "system" }}%(user)s{{ .Content }}{{ end }}{{ end }}%(end)s'
)
_WITHOUT_BREAK = (
    '{{ if and .Content (eq (slice .Content 0 1) "\\n") }}{{ slice .Content 1 }}'
    "{{ else }}{{ .Content }}{{ end }}"
)
# Go writes JSON with no spaces and with <, > and & escaped. This reads it byte by byte, and prints
# it as Transformers does. 34, 44, 58 and 92 are the quote, the comma, the colon and the backslash.
_SPACED = (
    '{{ define "spaced" }}{{ $from := 0 }}{{ $escape := 0 }}'
    "{{ $quoted := false }}{{ $escaped := false }}{{ $parted := false }}"
    '{{ range $at := len $ }}{{ if $parted }}{{ slice $ $from $at }}{{ " " }}{{ $from = $at }}'
    "{{ end }}{{ $sequence := slice $ $escape $at }}"
    + "".join(
        f"{{{{ if eq $sequence `\\u{ord(sign):04x}` }}}}{{{{ slice $ $from $escape }}}}{sign}"
        "{{ $from = $at }}{{ end }}"
        for sign in "<>&"
    )
    + "{{ $byte := index $ $at }}{{ $parted = and (not $quoted) (eq $byte 44 58) }}"
    "{{ if $escaped }}{{ $escaped = false }}"
    "{{ else if eq $byte 92 }}{{ $escaped = true }}{{ $escape = $at }}"
    "{{ else if eq $byte 34 }}{{ $quoted = not $quoted }}{{ end }}"
    "{{ end }}{{ slice $ $from }}{{ end }}"
)


def modelfile(
    tokenizer: PreTrainedTokenizerBase,
    settings: generation_config.Settings,
    config: PreTrainedConfig,
) -> str:
    """Returns its text, for the first file of the same folder."""
    values = generation_config.sampling(settings)
    values["repeat_penalty"] = settings.get("repetition_penalty", 1)
    if values["repeat_penalty"] != 1:  # Newer versions refuse -1 for the whole context.
        values["repeat_last_n"] = architecture.context_length(config)
    lines = [f"FROM ./{gguf.FILE}", *(f"PARAMETER {key} {value}" for key, value in values.items())]
    for number in generation_config.stop_tokens(settings.get("eos_token_id")):
        # A parameter has no escapes. The file itself names every stop token too.
        if (stop := tokenizer.decode([number])).isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')
    lines.append(f'TEMPLATE """{_template(tokenizer, vocabulary.rules(tokenizer, config))}"""')
    return "\n".join(lines) + "\n"


def _template(tokenizer: PreTrainedTokenizerBase, rules: vocabulary.Rules) -> str:
    """Returns the Go template. It takes tools if the model's writes them and calls as JSON."""
    if not tokenizer.chat_template:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = rendering.plain_template(tokenizer)
    plain = defaultdict(str, _frames(tokenizer, rules.opening, _PLAIN_CHATS))
    # Where the template has no place for a tool's result, it is the user's turn.
    plain |= {(before, "result"): plain["reply", "user"] for before in ("reply", "call")}
    plain |= {("user", "call"): plain["user", "reply"], ("result", "result"): "\n"}
    plain |= {("result", after): plain["user", after] for after in ("reply", "end")}
    with suppress(rendering.UnusableError):
        plain |= _frames(tokenizer, rules.opening, _CHATS)
    asked, reply, asked_again = _chat("user reply user")
    broken = reply | {"content": "\n" + reply["content"]}
    drops_break = rendering.render(tokenizer, [asked, broken, asked_again]) == rendering.render(
        tokenizer, [asked, reply, asked_again]
    )
    content = _WITHOUT_BREAK if drops_break else "{{ .Content }}"
    definitions, body = _SPACED + _defined("plain", plain), _body("plain", plain, content)
    try:
        with_tools = _frames(tokenizer, rules.opening, _CHATS, [_TOOL] * 2)
    except rendering.UnusableError:
        return definitions + body
    # Ollama looks for calls in an answer by the first bare text under `if .ToolCalls`.
    tag = with_tools["user", "call"].removeprefix(with_tools["user", "reply"]).strip()
    tag = tag if tag.isprintable() and not {*tag} & {*'{"'} else ""
    return (
        f"{definitions}{_schemas()}{_defined('tools', with_tools)}"
        f"{{{{ if false }}}}{{{{ if .ToolCalls }}}}{tag}{{{{ end }}}}{{{{ end }}}}"
        f"{{{{ if .Tools }}}}{_body('tools', with_tools, content)}{{{{ else }}}}{body}{{{{ end }}}}"
    )


def _schemas() -> str:
    """Returns Go templates that print what Ollama keeps of a schema as `tool_lists` does."""
    gap = '{{ $gap }}{{ $gap = ", " }}'

    def defined(name: str, body: str) -> str:
        return f'{{{{ define "{name}" }}}}{{{{ $gap := "" }}}}{body}{{{{ end }}}}'

    def schema(keys: list[str], properties: str) -> str:
        printed = {
            "anyOf": '{{ template "choices" . }}',
            "properties": f'{{{{ template "properties" {properties} }}}}',
        }
        fields = ""
        for key in keys:
            field = "$." + re.sub(r"^\$?(.)", lambda first: first[1].upper(), key)
            is_given = f'if ne (json {field}) "null"' if key == "properties" else f"with {field}"
            value = printed.get(key, '{{ template "spaced" (json .) }}')
            fields += f'{{{{ {is_given} }}}}{gap}"{key}": {value}{{{{ end }}}}'
        return '{{ "{" }}' + fields + "}"

    each = '{{ template "property" . }}{{ end }}'
    named = "{{ range $name, $_ := . }}" + gap + '{{ template "spaced" (json $name) }}: '
    outermost = ["type", "items", "properties", "required", "$defs"]
    return (
        defined("parameters", schema(outermost, ".Properties"))
        + defined("property", schema(tool_lists.ORDER, ".Properties.ToMap"))
        + defined("properties", '{{ "{" }}' + named + each + "}")
        + defined("choices", "[{{ range . }}" + gap + each + "]")
    )


def _body(name: str, frames: Frames, content: str) -> str:
    """Returns the actions that print a request, with the frames that are defined as `name`."""
    parts = {kind: _PART % {"frames": name, "kind": kind} for kind in (*_KINDS.values(), "end")}
    tools = _TOOLS * (("tool", "tool") in frames)
    opening = tools + _SYSTEM if ("tool", "system") in frames else _SYSTEM + tools
    return '{{ $last := "start" }}' + (opening + _TURNS) % (parts | {"content": content})


def _defined(name: str, frames: Frames) -> str:
    """Returns a Go template that prints the frame for two kinds, such as "user reply"."""
    cases = "".join(
        f'{{{{ if eq . "{before} {after}" }}}}{{{{ {_literal(frame)} }}}}{{{{ end }}}}'
        for (before, after), frame in frames.items()
    )
    return f'{{{{ define "{name}" }}}}{cases}{{{{ end }}}}'


def _literal(text: str) -> str:
    """Returns a Go string. A Modelfile loses whatever is not printable, such as a wide space."""
    escapes = {"\\": r"\\", '"': r"\"", "\n": r"\n"}
    spelled = (escapes.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(spelled)}"'


def _frames(
    tokenizer: PreTrainedTokenizerBase, opening: str, chats: list[str], tools: rendering.Tools = ()
) -> Frames:
    """Returns the frames of these chats, each with a system prompt and without.

    Raises `UnusableError` if the template rewrites or moves tools or calls, or varies their frames.
    """
    frames: Frames = {}
    everywhere: list[tuple[tuple[str, str], str]] = []
    for system, chat in itertools.product(("system ", ""), chats):
        text = rendering.render(tokenizer, _chat(system + chat), tools, to_answer=True)
        if tokenization.bos_prefix(tokenizer):  # Ollama adds it.
            text = text.removeprefix(tokenizer.bos_token)
        for token in tokenizer.added_tokens_decoder.values():  # Phi's swallow white space.
            if token.lstrip or token.rstrip:
                before, after = r"\s*" * token.lstrip, r"\s*" * token.rstrip
                text = re.sub(f"{before}({re.escape(token.content)}){after}", r"\1", text)
        pieces = re.split(f"({'|'.join(map(re.escape, _KINDS))})", opening + text)
        kinds = [_KINDS[piece] for piece in pieces[1::2]]
        listed, turns = ["tool"] * len(tools), chat.split()
        orders = [*system.split(), *listed, *turns], [*listed, *system.split(), *turns]
        seen = list(zip(itertools.pairwise(["start", *kinds, "end"]), pieces[::2], strict=True))
        frames |= seen
        everywhere += seen
        is_regular = kinds in orders and all(frames[pair] == frame for pair, frame in everywhere)
        if not is_regular and (tools or "call" in turns):
            raise rendering.UnusableError
    return frames


def _chat(kinds: str) -> list[Message]:
    """Returns a conversation of stand-ins. A call joins any reply or call before it."""
    messages: list[Message] = []
    for kind in kinds.split():
        if kind != "call":
            role = {"reply": "assistant", "result": "tool"}.get(kind, kind)
            messages.append({"role": role, "content": _TEXTS[kind]})
            continue
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        call: dict[str, Any] = {"type": "function", "function": _CALL}
        messages[-1].setdefault("tool_calls", []).append(call)
    return messages
