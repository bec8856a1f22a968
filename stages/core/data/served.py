"""How the model is prompted and decoded, in scoring and in every export, as `preflight` settled."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from stages.core import paths
from stages.core.data import tokenization
from stages.core.data.settings import Chat
from stages.core.pipeline import artifacts, pins


def chat() -> Chat:
    """Returns the `chat` parameters, with the system prompt that the data may have given."""
    return Chat(**artifacts.read_manifest(paths.PREFLIGHT)["chat"])


def generation() -> dict[str, Any]:
    """Returns the content of an export's generation config."""
    return dict(artifacts.read_manifest(paths.PREFLIGHT)["generation"])


def tokenizer() -> PreTrainedTokenizerBase:
    """Returns the model's tokenizer, set to render chats as the run does."""
    return tokenization.load_tokenizer(pins.fetch(pins.read(paths.MODEL_PIN)), chat())


def exported_tokenizer() -> PreTrainedTokenizerBase:
    """Returns it with the template that renders them so in any other program too."""
    found = tokenizer()
    found.default_system = None
    found.chat_template = artifacts.read_manifest(paths.PREFLIGHT)["chat_template"]
    return found
