"""With the run's Modelfile, Ollama gets the prompt tokens and the decoding that were scored."""

import os
import re
import shutil
import subprocess
import time
from contextlib import suppress

import httpx
import loopback
import pytest
import tiny
import torch
from test_files import LLAMA, written
from test_served import (
    ASKED,
    NO_BOS,
    SKIPS_SYSTEM,
    SPACES,
    THINKS,
    TOOL_USE,
    TWO_ROLES,
    UNTIDY,
    exported,
    with_bos,
)

from stages.core.data import rendering, spelling_out, tokenization
from stages.core.data.settings import Chat
from stages.core.formats.gguf import ollama
from stages.core.model import generation_config, loading
from stages.core.quant.artifact import QuantizedModel

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="no Ollama")
CHATS = [
    ASKED,
    [{"role": "system", "content": "Be brief."}, *ASKED],
    [*ASKED, {"role": "assistant", "content": "Air."}, {"role": "user", "content": "And?"}],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    host, home = f"127.0.0.1:{loopback.free_port()}", str(tmp_path_factory.mktemp("home"))
    environment = os.environ | {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": home}
    client = httpx.Client(base_url=f"http://{host}", trust_env=False, timeout=120)
    with client, subprocess.Popen(["ollama", "serve"], env=environment) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    if client.get("/").is_success:
                        break
                time.sleep(0.05)
            yield client, environment
        finally:
            process.terminate()


def created(folder, server):
    """Returns a function that asks Ollama for the answer of the folder's checkpoint to a chat."""

    def post(messages, **more):
        options = {"num_predict": 6, "num_thread": 1}
        body = {"model": folder.name, "messages": messages, "stream": False, "options": options}
        return client.post("/api/chat", json=body | more).raise_for_status().json()

    client, environment = server
    written(folder, folder, QuantizedModel())
    settled = tokenization.load_tokenizer(folder), generation_config.read(folder)
    (file := folder / ollama.FILE).write_text(
        ollama.modelfile(*settled, loading.load_config(folder))
    )
    subprocess.run(["ollama", "create", folder.name, "-f", file], env=environment, check=True)
    return post


def prompt(post, messages, **more):
    return post(messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]


@needs_ollama
@pytest.mark.parametrize(
    ("tokenizer", "chat"),
    [
        (tiny.tokenizer, Chat(system='Say """ja""" or \\no, {{ in }} 100%\n\tKöln.')),
        (lambda: tiny.tokenizer(SKIPS_SYSTEM), Chat(system=SPACES)),
        (lambda: with_bos("{{ bos_token }}" + NO_BOS), None),
        (
            lambda: tiny.tokenizer(TWO_ROLES + tiny.TEMPLATE + THINKS),
            Chat(options={"enable_thinking": False}),
        ),
    ],
)
def test_a_request_with_no_settings_is_answered_as_it_was_scored(tmp_path, server, tokenizer, chat):
    original = exported(tmp_path, tokenizer(), chat)
    model, post = loading.load(tmp_path), created(tmp_path, server)
    for messages in CHATS:
        text = rendering.render(original, messages, to_answer=True)
        shown = prompt(post, messages)
        assert original.decode(tokenization.bos_prefix(original)) + shown == text
        tokens = tokenization.encode_text(original, text)
        found = post(messages, logprobs=True)
        assert found["prompt_eval_count"] == len(tokens)
        for step in found["logprobs"]:  # Each is the likeliest token, or all but ties with it.
            log_p = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
            tokens += tokenization.encode_text(original, step["token"])
            assert log_p[tokens[-1]] > log_p.max() - 0.02


@needs_ollama
@pytest.mark.parametrize(
    "template",
    [tiny.TEMPLATE, TWO_ROLES + tiny.TEMPLATE, {"default": tiny.TEMPLATE, "tool_use": TOOL_USE}],
    ids=["spelled out", "two roles", "its own"],
)
def test_tools_are_put_as_they_were_tuned(tmp_path, server, template):
    fields = {"city": {"type": "string", "description": 'Such as "Köln", or: <a> & \\u003c\\'}}
    schema = {"type": "object", "properties": fields, "required": ["city"]}
    functions = [("weather", schema), ("time", {"type": "object", "properties": {}})]
    tools = [
        {"type": "function", "function": {"name": name, "description": "Tells", "parameters": own}}
        for name, own in functions
    ]
    arguments = {"city": "A, b: c", "days": [1, {"all": True}]}
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    calls = {"role": "assistant", "content": "", "tool_calls": [call, call]}
    result = {"role": "tool", "content": "12"}
    used = [*CHATS[1], calls, result, result, calls | {"content": "Again."}, result]
    original = exported(tmp_path, tiny.tokenizer(template), with_tools=True)
    post = created(tmp_path, server)
    for chat, given in [
        (ASKED, tools[:1]),
        (used, tools),
        ([*used, *CHATS[2][1:]], tools),
        (ASKED, []),
        (ASKED, UNTIDY),
    ]:
        tuned = spelling_out.fitted(original, chat, given, lambda _: None)
        assert prompt(post, chat, tools=given) == rendering.render(original, *tuned, to_answer=True)
    assert "{{ if .ToolCalls }}<tool_call>{{" in (tmp_path / ollama.FILE).read_text()


@needs_ollama
def test_a_model_with_no_template_gets_turn_after_turn(tmp_path, server):
    exported(tmp_path, tiny.tokenizer(None))
    post = created(tmp_path, server)
    for reply in ("Air.", "\nAir."):  # The model writes that line break itself.
        chat = [*CHATS[1], {"role": "assistant", "content": reply}, CHATS[2][2]]
        assert prompt(post, chat) == "Be brief.\nWhy is the sky blue?\nAir.</s>And?"


@pytest.mark.parametrize(("penalty", "windows"), [(1.0, []), (1.2, ["2048"])])
def test_the_penalty_has_a_window_that_every_version_takes(penalty, windows):
    text = ollama.modelfile(tiny.tokenizer(), {"repetition_penalty": penalty}, LLAMA)
    assert re.findall(r"repeat_last_n (.*)", text) == windows
