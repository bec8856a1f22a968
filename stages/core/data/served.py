"""The model, and how it is prompted and decoded in scoring and in every export.

`preflight` settles that once.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from stages.core.data import tokenization
from stages.core.data.settings import Chat
from stages.core.pipeline import artifacts, pins


@dataclass(frozen=True)
class Served:
    """All of it holds for every format."""

    name: str
    checkpoint: Path
    chat: Chat  # with the system prompt that the data may have given
    generation: dict[str, Any]  # the content of an export's generation config
    chat_templates: list[Any]  # as `served_template.candidates` gives them
    context: int | None = None  # the most tokens that the model and any teacher take

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Returns the model's tokenizer, set to render chats as the run does."""
        return tokenization.load_tokenizer(self.checkpoint, self.chat)

    def exported_tokenizer(self) -> PreTrainedTokenizerBase:
        """Returns it with the template that renders them so in any other program too."""
        tokenizer = self.tokenizer()
        tokenizer.default_system = None
        tokenizer.chat_template = next(iter(self.chat_templates), None)
        return tokenizer


def write(folder: Path, served: Served) -> None:
    """Stores all but the model's name and place, which its pin has."""
    artifacts.write_manifest(
        folder,
        chat=served.chat.model_dump(mode="json"),
        generation=served.generation,
        chat_templates=served.chat_templates,
        context=served.context,
    )


def read(folder: Path, model_pin: Path) -> Served:
    """Returns what `write` stored, for the model that is pinned in that file."""
    fields, model = artifacts.read_manifest(folder), pins.read(model_pin)
    return Served(Path(model.name).name, pins.fetch(model), Chat(**fields.pop("chat")), **fields)
