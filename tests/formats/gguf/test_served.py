"""A request with no settings gets the prompt tokens and the decoding that a run is scored with."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import loopback
import openvino_genai
import pytest
import tiny
import tokenizers
import torch
from codes import as_served
from test_files import LLAMA, needs_llama_cpp, of_sentencepiece, written

from benchmarks import llama_cpp
from stages.core.data import rendering, served_template, spelling_out, tokenization
from stages.core.data.settings import Chat
from stages.core.errors import UserError
from stages.core.formats.gguf import vocabulary
from stages.core.formats.openvino import exporter, genai_template
from stages.core.quant.artifact import QuantizedModel

ASKED = [{"role": "user", "content": "Why is the sky blue?"}]
NO_BOS = tiny.TEMPLATE.replace("<s>", "#")
THINKS = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
TWO_ROLES = (
    "{% for turn in messages %}{% if turn.role in ['system', 'tool'] %}"
    "{{ raise_exception('No such role') }}{% endif %}{% endfor %}"
)
SKIPS_SYSTEM = tiny.TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
TOOL_USE = (
    "{% macro listed(tool) %}{{ tool | tojson }};{% endmacro %}\n"
    "Tools: {% for tool in tools %}{{ listed(tool) }}{% endfor %}"
    "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}"
    "</s>{% endfor %}{{ '<s>assistant: ' if add_generation_prompt else '' }}\n"
)
SPACES = "\u3000Sois bref\xa0: merci\u202f!\u3000\u0645\u06cc\u200c\u0631\u0648\u0645 "
SPACES += "\U0001f469\u200d\U0001f373\U000e0067\x0c\xad\xa0\n"
TOOL = {"name": "weather", "description": "Tells it, in °C", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"in": "Köln", "day": 1}}}
USED = [
    {"role": "system", "content": "Be brief."},
    *ASKED,
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "12"},
    {"role": "tool", "content": "14"},
]


STOPS = {"title": "Stops", "items": {"type": "object", "title": "Stop"}, "type": "array"}
SEAT = {"required": ["row"], "properties": {"row": {"enum": [1, 2]}, "Deck": {}}, "type": "object"}
FIELDS = {
    "title": {"description": "Dr, or <none>", "anyOf": [{"type": "string"}, {"type": "null"}]},
    "items": STOPS,
    "Seat": SEAT | {"additionalProperties": False, "description": ""},
    "day": {"default": None, "type": ["integer", "null"]},
}
BOOKING = {"properties": FIELDS, "additionalProperties": False, "required": [], "type": "object"}
# Tools as people write them, which each server passes to the template in another form.
UNTIDY = [
    {"function": {"parameters": BOOKING, "strict": True, "name": "book"}, "type": "function"},
    {"type": "function", "function": {"name": "hang_up"}},
    {"type": "function", "function": {"name": "wait", "parameters": {"properties": {}}}},
]


def in_ascii(kind="llama"):
    """A model that prefers letters, since llama-server fails on an answer that is not UTF-8."""
    model, tokenizer = tiny.model(kind, tie_word_embeddings=False), tiny.tokenizer()
    for token in range(tiny.VOCABULARY):
        model.lm_head.weight[token] *= (
            token < len(tokenizer) and tokenizer.decode([token]).isascii()
        )
    return model


def exported(folder, tokenizer, chat=None, with_tools=False, kind="llama", **settings):
    """Returns a checkpoint with the template that preflight chooses, and its tokenizer before."""
    in_ascii(kind).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": 1} | settings))
    original = tokenization.load_tokenizer(folder, chat)
    if chat or with_tools:
        model = as_served(folder, chat)
        templates = served_template.candidates(folder, model.chat, with_tools, [TOOLS] * with_tools)
        tokenizer.chat_template = genai_template.to_export(replace(model, chat_templates=templates))
        tokenizer.save_pretrained(folder)
    return original


def llama_server(checkpoint):
    return serving(written(checkpoint, checkpoint, QuantizedModel()))


@contextmanager
def serving(file, *options, port=None):
    port = port or loopback.free_port()
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    with client, subprocess.Popen([*command, "-c", "1024", "-np", "1", *options]) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            server.kill()


def prompt_tokens(post, **request):
    text = post("/apply-template", **request)["prompt"]
    tokens = post("/tokenize", content=text, add_special=True)["tokens"]
    usage = post("/v1/chat/completions", **request, max_tokens=1, grammar='root ::= "a"')["usage"]
    assert usage["prompt_tokens"] == len(tokens)
    return tokens


def with_bos(template, added=True):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_bos_token = added
    return tokenizer


def without_bos(template):
    tokenizer = tiny.tokenizer(template)
    tokenizer.bos_token, tokenizer.pad_token = None, "<s>"
    return tokenizer


def in_pieces(folder, template):
    tokenizer = of_sentencepiece(folder / "pieces")
    tokenizer.chat_template = template
    return tokenizer


PROMPTS = {
    "a BOS that the template lacks": lambda _: with_bos(NO_BOS),
    "a BOS in both": lambda _: with_bos("{{ bos_token }}" + NO_BOS),
    "a BOS in the template alone": lambda _: with_bos("{{ bos_token }}" + NO_BOS, added=False),
    "no BOS": lambda _: without_bos("{{ bos_token }}{{ pad_token }}" + NO_BOS),
    "no template": lambda _: with_bos(None),
    "thinking by default": lambda _: tiny.tokenizer(tiny.TEMPLATE + THINKS),
    "no thinking by default": lambda _: tiny.tokenizer(
        tiny.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}{{ date_string | default(1) }}"
    ),
    "pieces after a special token": lambda folder: in_pieces(folder, tiny.TEMPLATE),
    "pieces at the start": lambda folder: in_pieces(folder, NO_BOS),
}


@needs_llama_cpp
@pytest.mark.parametrize("case", PROMPTS)
def test_llama_server_gives_the_prompt_that_was_scored(tmp_path, case):
    original = exported(tmp_path / "m", PROMPTS[case](tmp_path))
    with llama_server(tmp_path / "m") as post:
        found = prompt_tokens(post, messages=ASKED)
    assert found == tokenization.encode_prompt(original, ASKED[0]["content"])


@needs_llama_cpp
def test_llama_server_follows_the_chat_options(tmp_path):
    template = tiny.TEMPLATE + THINKS + "{% if enable_thinking %}<think>{% endif %}"
    chat = Chat(options={"enable_thinking": False})
    original = exported(tmp_path, tiny.tokenizer(template), chat)
    with llama_server(tmp_path) as post:
        found = prompt_tokens(post, messages=ASKED)
    assert found == tokenization.encode_prompt(original, ASKED[0]["content"])
    assert original.decode(found).endswith("<think></think>")


@pytest.mark.parametrize("template", [tiny.TEMPLATE, TWO_ROLES + tiny.TEMPLATE, None])
def test_a_request_without_a_system_prompt_gets_the_runs_in_every_engine(tmp_path, template):
    system = 'Say "ja" or \\no, {{ in }} 100%}\n\tKöln.'
    original = exported(tmp_path, tiny.tokenizer(template), Chat(system=system))
    chats, tokenizer = [ASKED, USED[:2]], tokenization.load_tokenizer(tmp_path)
    expected = [rendering.render(original, chat, to_answer=True) for chat in chats]
    assert system in expected[0] and "Köln" not in expected[1] and "Be brief." in expected[1]
    # vLLM renders with Transformers.
    assert (
        tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False) == expected
    )
    exporter.write_tokenizer(tmp_path, tokenizer)
    converted = openvino_genai.Tokenizer(tmp_path)
    assert [converted.apply_chat_template(chat, True) for chat in chats] == expected
    if llama_cpp.is_installed():
        with llama_server(tmp_path) as post:
            assert [post("/apply-template", messages=chat)["prompt"] for chat in chats] == expected


@pytest.mark.parametrize(
    "template",
    [tiny.TEMPLATE, tiny.TEMPLATE.replace("['content']", ".content | trim"), SKIPS_SYSTEM],
    ids=["plain", "trims", "skips system turns"],
)
def test_unusual_spaces_in_the_system_prompt_give_every_engine_the_same_tokens(tmp_path, template):
    original = exported(tmp_path, tiny.tokenizer(template), Chat(system=SPACES))
    expected = tokenization.encode_prompt(original, ASKED[0]["content"])
    assert SPACES.strip() in original.decode(expected)
    tokenizer = tokenization.load_tokenizer(tmp_path)
    assert tokenization.encode_prompt(tokenizer, ASKED[0]["content"]) == expected
    exporter.write_tokenizer(tmp_path, tokenizer)
    converted = openvino_genai.Tokenizer(tmp_path)
    encoded = converted.encode(converted.apply_chat_template(ASKED, True), add_special_tokens=False)
    assert encoded.input_ids.data[0].tolist() == expected
    if llama_cpp.is_installed():
        with llama_server(tmp_path) as post:
            assert prompt_tokens(post, messages=ASKED) == expected


@needs_llama_cpp
def test_phis_tokens_swallow_white_space_in_llama_server_too(tmp_path):
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("\n{{", "<|turn|>\n{{") + " <|end|>\n")
    marks = [("<|turn|>", False), ("<|end|>", True)]
    tokenizer.add_tokens([tokenizers.AddedToken(t, rstrip=True, lstrip=both) for t, both in marks])
    original = exported(tmp_path, tokenizer, kind="phi3")
    with llama_server(tmp_path) as post:
        found = prompt_tokens(post, messages=ASKED)
    assert found == tokenization.encode_prompt(original, ASKED[0]["content"])


@needs_llama_cpp
def test_a_request_can_still_turn_thinking_off(tmp_path):
    exported(tmp_path, tiny.tokenizer(tiny.TEMPLATE + THINKS))
    with llama_server(tmp_path) as post:
        found = post(
            "/apply-template", messages=ASKED, chat_template_kwargs={"enable_thinking": False}
        )
    assert found["prompt"].endswith("<think></think>")


@needs_llama_cpp
def test_llama_server_decodes_greedily_with_the_penalty_and_every_stop(tmp_path):
    prompt, penalty = list(range(100, 200)), {"repetition_penalty": 3.0}
    answer = in_ascii().generate(torch.tensor([prompt]), max_new_tokens=8, **penalty)[0, 100:]
    stops = sorted({1, 2, 3, 4, 5, answer[-1].item()})
    assert len(stops) == 6 and stops[-1] not in answer[:-1]
    exported(tmp_path, tiny.tokenizer(), eos_token_id=stops, temperature=0.7, **penalty)
    with llama_server(tmp_path) as post:
        found = post("/completion", prompt=prompt, n_predict=20, return_tokens=True)
    assert (found["tokens"], found["stop_type"]) == (answer.tolist(), "eos")


@needs_llama_cpp
def test_llama_server_samples_as_transformers_does(tmp_path):
    exported(tmp_path, tiny.tokenizer(), do_sample=True, top_p=0.5)
    with llama_server(tmp_path) as post:
        found = post("/completion", prompt=[5], n_predict=0)["generation_settings"]
    assert [found[key] for key in ("temperature", "top_k", "top_p", "min_p")] == [1, 50, 0.5, 0]
    assert found["samplers"] == ["penalties", "temperature", "top_k", "top_p", "min_p"]


@pytest.mark.parametrize("refusal", ["", TWO_ROLES], ids=["any role", "two roles"])
@pytest.mark.parametrize("engine", ["genai", pytest.param("llama", marks=needs_llama_cpp)])
def test_tools_are_served_in_the_tags_that_were_tuned(tmp_path, refusal, engine):
    original = exported(tmp_path, tiny.tokenizer(refusal + tiny.TEMPLATE), with_tools=True)
    chats, tokenizer = [ASKED, USED], tokenization.load_tokenizer(tmp_path)
    tuned = [spelling_out.fitted(original, chat, TOOLS, lambda _: None) for chat in chats]
    expected = [rendering.render(original, *chat, to_answer=True) for chat in tuned]
    assert "<tools>" in expected[0] and ("<tool_response>" in expected[1]) == bool(refusal)
    options = {"tools": TOOLS, "add_generation_prompt": True}
    assert tokenizer.apply_chat_template(chats, **options, tokenize=False) == expected
    if engine == "genai":
        exporter.write_tokenizer(tmp_path, tokenizer)
        converted = openvino_genai.Tokenizer(tmp_path)
        assert [converted.apply_chat_template(chat, **options) for chat in chats] == expected
        return
    with llama_server(tmp_path) as post:
        found = [post("/apply-template", messages=chat, tools=TOOLS)["prompt"] for chat in chats]
    assert found == expected


@pytest.mark.parametrize(
    "template",
    [
        tiny.TEMPLATE,
        TOOL_USE.replace("in tools", "in tools or []")
        .replace("call ", "tool ")
        .replace("call.", "tool."),
        "{{ tools | tojson if tools else '' }}" + tiny.TEMPLATE,
    ],
    ids=["spelled out", "one by one", "as a list"],
)
def test_a_tool_is_written_as_it_was_tuned_however_it_arrives(tmp_path, template):
    limited = {"properties": {"n": {"minimum": 0, "maximum": 2.5, "type": "number"}}}
    tools = [*UNTIDY, {"type": "function", "function": {"name": "count", "parameters": limited}}]
    original = exported(tmp_path, tiny.tokenizer(template), with_tools=True)
    expected = served_template.prompt(original, ASKED, tools)
    assert '{"name": "hang_up", "description": "", "parameters": {}}' in expected
    assert '{"type": "number", "maximum": 2.5, "minimum": 0}' in expected
    assert '"title": {"anyOf"' in expected and "strict" not in expected
    nulls = dict.fromkeys(["name", "description", "parameters"])
    as_vllm_passes = [tool | {"function": nulls | tool["function"]} for tool in tools]
    tokenizer = tokenization.load_tokenizer(tmp_path)
    after_calls = tokenizer.apply_chat_template(
        USED, tools, add_generation_prompt=True, tokenize=False
    )
    assert after_calls == served_template.prompt(original, USED, tools)
    exporter.write_tokenizer(tmp_path, tokenizer)
    converted = openvino_genai.Tokenizer(tmp_path)
    for given in (tools, as_vllm_passes, json.loads(json.dumps(tools, sort_keys=True))):
        options = {"tools": given, "add_generation_prompt": True}
        assert served_template.prompt(original, ASKED, given) == expected
        assert tokenizer.apply_chat_template(ASKED, **options, tokenize=False) == expected
        assert converted.apply_chat_template(ASKED, **options) == expected
    if llama_cpp.is_installed():
        with llama_server(tmp_path) as post:
            assert post("/apply-template", messages=ASKED, tools=tools)["prompt"] == expected


@needs_llama_cpp
def test_llama_server_parses_the_calls_that_were_tuned(tmp_path):
    tokenizer = tiny.tokenizer()
    (reply,), _ = spelling_out.fitted(tokenizer, USED[2:3], (), lambda _: None)
    tokenizer.add_tokens([reply["content"]])  # The model is made to write both calls as one token.
    exported(tmp_path, tokenizer, with_tools=True)
    forced = {"logit_bias": [[len(tokenizer) - 1, 100]], "max_tokens": 1}
    with llama_server(tmp_path) as post:
        answer = post("/v1/chat/completions", messages=ASKED, tools=TOOLS, **forced)
    calls = [call["function"] for call in answer["choices"][0]["message"]["tool_calls"]]
    assert [call | {"arguments": json.loads(call["arguments"])} for call in calls] == 2 * [
        CALL["function"]
    ]


def test_a_misspelt_chat_option_is_refused(project):
    exported(Path("m"), tiny.tokenizer(tiny.TEMPLATE + THINKS))
    project.set({"model": "m", "chat.options": {"enable_think": False}})
    with pytest.raises(SystemExit, match=r"has enable_think, which .* Write enable_thinking"):
        project.run("resolve", "preflight")


@pytest.mark.parametrize("fault", ["lstrip", "rstrip", "single_word", "Lowercase", "NFKC", "bytes"])
@pytest.mark.parametrize("pieces", [False, True])
def test_a_tokenizer_that_gguf_cannot_express_is_refused(tmp_path, fault, pieces):
    tokenizer = in_pieces(tmp_path, None) if pieces else tiny.tokenizer()
    backend = tokenizer.backend_tokenizer
    if fault == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(use_regex=False)
        backend.model.byte_fallback = True
    elif fault.islower():
        tokenizer.add_tokens([tokenizers.AddedToken("<mark>", **{fault: True})])
    else:
        backend.normalizer = getattr(tokenizers.normalizers, fault)()
    with pytest.raises(UserError, match=r"other tokens.*out of export\.formats"):
        vocabulary.rules(tokenizer, LLAMA)


def test_a_byte_fallback_that_never_happens_is_passed_over():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.model.byte_fallback = True
    assert vocabulary.rules(tokenizer, LLAMA)[:2] == ("gpt2", "gpt-2")


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("gguf", {"eos_token_id": list(range(1, 8))}, "holds 6 stop tokens"),
        ("gguf", {"stop_strings": "###"}, "stop_strings of"),
        ("compressed-tensors", {"min_new_tokens": 4}, "min_new_tokens of 4"),
    ],
)
def test_settings_that_a_server_would_ignore_are_refused(project, name, settings, said):
    exported(Path("m"), tiny.tokenizer(), **settings)
    project.set({"model": "m", "export.formats": [name]})
    with pytest.raises(SystemExit, match=said):
        project.run("resolve", "preflight")
