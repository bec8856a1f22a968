"""From text to tokens."""

import re
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering, tokenizer_files
from stages.core.data.rendering import UnusableError
from stages.core.data.settings import Chat
from stages.core.errors import UserError


def load_tokenizer(folder: Path, chat: Chat | None = None) -> PreTrainedTokenizerBase:
    """Returns the checkpoint's tokenizer, set to render as `chat` says, or refuses the folder."""
    return rendering.configure(tokenizer_files.load(folder), chat or Chat())


def cut(text: str, length: int) -> list[str]:
    """Returns `text` in pieces of at most `length`, each cut before a space where it has one."""
    if len(text) <= length:
        return [text]
    return re.findall(rf".{{1,{length}}}(?=\s|\Z)|.{{{length}}}", text, re.DOTALL)


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Returns the tokens of `text`, without special ones around it."""
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    """Returns the tokens before an answer: a user's turn, if there is a chat template."""
    if not tokenizer.chat_template:
        opened = bos_prefix(tokenizer) + encode_text(tokenizer, prompt)
        return without_doubled_marks(tokenizer, opened)
    try:
        text = rendering.render(tokenizer, [{"role": "user", "content": prompt}], to_answer=True)
    except UnusableError as reason:
        raise UserError(
            f"prompts cannot be put to the model, since {reason}. "
            "Check chat.options, or mend the model's chat_template.jinja."
        ) from reason
    return encode_text(tokenizer, text)


def without_marks(text: str, first: Sequence[str | None], last: Sequence[str | None]) -> str:
    """Returns `text` without the special tokens at its ends that are about to be added to it."""
    # The second pass reads backwards, since a search for the end would start anew at each mark.
    for marks in (first, [mark[::-1] for mark in last if mark]):
        if present := sorted((mark for mark in marks if mark and mark in text), key=len):
            text = re.sub(rf"\A(?:\s*(?:{'|'.join(map(re.escape, present[::-1]))}))+", "", text)
        text = text[::-1]
    return text


def without_doubled_marks(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> list[int]:
    """Returns `tokens` without any BOS or EOS that repeats the token before it."""
    marks = {tokenizer.bos_token_id, tokenizer.eos_token_id}
    pairs = zip([-1, *tokens], tokens, strict=False)
    return [token for earlier, token in pairs if token != earlier or token not in marks]


def bos_prefix(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the BOS token in a list if the model expects one before plain text, else []."""
    first = tokenizer.encode("a")[0]
    return [first] if first == tokenizer.bos_token_id else []
