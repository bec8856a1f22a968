"""With the run's Modelfile, Ollama gets the prompt tokens and the decoding that were scored."""

import os
import shutil
import subprocess
import time
from contextlib import suppress

import httpx
import loopback
import pytest
import tiny
import torch
from test_files import written
from test_served import ASKED, NO_BOS, THINKS, TWO_ROLES, exported, with_bos

from stages.core.data import rendering, tokenization
from stages.core.data.settings import Chat
from stages.core.llama_cpp import ollama
from stages.core.model import generation_config, loading
from stages.core.quant.artifact import QuantizedModel

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="no Ollama")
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


@pytest.mark.parametrize(
    ("tokenizer", "chat"),
    [
        (tiny.tokenizer, Chat(system='Say """ja""" or \\no, {{ in }} 100%\n\tKöln.')),
        (lambda: with_bos("{{ bos_token }}" + NO_BOS), None),
        (
            lambda: tiny.tokenizer(TWO_ROLES + tiny.TEMPLATE + THINKS),
            Chat(options={"enable_thinking": False}),
        ),
    ],
)
def test_a_request_with_no_settings_is_answered_as_it_was_scored(tmp_path, server, tokenizer, chat):
    def post(messages, **more):
        options = {"num_predict": 6, "num_thread": 1}
        body = {"model": tmp_path.name, "messages": messages, "stream": False, "options": options}
        return client.post("/api/chat", json=body | more).raise_for_status().json()

    (client, environment), original = server, exported(tmp_path, tokenizer(), chat)
    model, settings = loading.load(tmp_path), generation_config.read(tmp_path)
    written(tmp_path, tmp_path, QuantizedModel())
    (file := tmp_path / ollama.FILE).write_text(ollama.modelfile(original, settings, model.config))
    subprocess.run(["ollama", "create", tmp_path.name, "-f", file], env=environment, check=True)
    for messages in CHATS:
        text = rendering.render(original, messages, to_answer=True)
        shown = post(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert original.decode(tokenization.bos_prefix(original)) + shown == text
        tokens = tokenization.encode_text(original, text)
        found = post(messages, logprobs=True)
        assert found["prompt_eval_count"] == len(tokens)
        for step in found["logprobs"]:  # Each is the likeliest token, or all but ties with it.
            log_p = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
            tokens += tokenization.encode_text(original, step["token"])
            assert log_p[tokens[-1]] > log_p.max() - 0.02
