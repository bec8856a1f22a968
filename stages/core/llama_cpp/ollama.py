"""The Modelfile with which Ollama prompts and decodes a GGUF file as it was scored.

Ollama runs no Jinja, and ignores a file's settings for decoding. So the text that the chat template
puts around plain turns is written out again, as a Go template.
"""

import json
import re

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from stages.core.data import rendering, tokenization
from stages.core.llama_cpp import file, vocabulary
from stages.core.model import generation_config

FILE = "Modelfile"
_TEMPLATE = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}{{ range $i, $_ := .Messages }}"
    "{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%s{{ end }}'
    '{{ else if ne .Role "system" }}{{ .Content }}{{ if $last }}%s{{ else }}%s{{ end }}'
    "{{ end }}{{ end }}"
)


def modelfile(
    tokenizer: PreTrainedTokenizerBase,
    settings: generation_config.Settings,
    config: PreTrainedConfig,
) -> str:
    """Returns its text, for the first file of the same folder."""
    values = generation_config.sampling(settings) | {"repeat_last_n": -1}
    values["repeat_penalty"] = settings.get("repetition_penalty", 1)
    stops = generation_config.stop_tokens(settings.get("eos_token_id"))
    lines = [f"FROM ./{file.FIRST}", *(f"PARAMETER {key} {one}" for key, one in values.items())]
    lines += (f'PARAMETER stop "{tokenizer.decode([number])}"' for number in stops)
    if tokenizer.chat_template:
        opening = vocabulary.rules(tokenizer, config).opening
        first, answer, ask, last = _frames(tokenizer, opening, "user", "assistant", "user")
        # A template that drops a system prompt has only the frames of the user's turn.
        around_system = ['{{ "" }}', *_frames(tokenizer, opening, "system", "user")][-3:-1]
        lines.append(f'TEMPLATE """{_TEMPLATE % (*around_system, first, ask, last, answer)}"""')
    return "\n".join(lines) + "\n"


def _frames(tokenizer: PreTrainedTokenizerBase, opening: str, *roles: str) -> list[str]:
    """Returns the text before, between and after such turns, each as a Go action that prints it."""
    chat = [{"role": role, "content": rendering.STAND_IN} for role in roles]
    text = rendering.render(tokenizer, chat, to_answer=True)
    if tokenization.bos_prefix(tokenizer):  # Ollama adds it.
        text = text.removeprefix(tokenizer.bos_token)
    for token in tokenizer.added_tokens_decoder.values():  # Phi's swallow white space.
        swallowed = r"\s*" * token.lstrip + f"({re.escape(token.content)})" + r"\s*" * token.rstrip
        text = re.sub(swallowed, r"\1", text)
    frames = (opening + text).split(rendering.STAND_IN)
    return ["{{ " + json.dumps(frame, ensure_ascii=False) + " }}" for frame in frames]
