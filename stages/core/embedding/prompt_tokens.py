"""Writes what a `Prompter` reads, and stores triplets as tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoProcessor, PreTrainedConfig

from stages.core.data import examples, tokenization
from stages.core.embedding import embedder
from stages.core.embedding.embedder import Prompter
from stages.core.embedding.settings import Prompts
from stages.core.embedding.triplets import Triplet
from stages.core.errors import UserError, first_line
from stages.core.pipeline import artifacts, pins

NO_NEGATIVE = -1


def write_prompter(
    folder: Path, checkpoint: Path, config: PreTrainedConfig, prompts: Prompts
) -> None:
    """Stores the processor, and the prompts as the chat template renders them."""
    sees = hasattr(config, "vision_config")
    tokenizer = tokenization.load_tokenizer(checkpoint)
    processor = _processor(checkpoint, config) if sees else tokenizer

    def whole(prompt: str) -> str:
        if not (prompts.chat and (processor.chat_template or tokenizer.chat_template)):
            return str(tokenizer.decode(tokenization.bos_prefix(tokenizer))) + prompt
        in_parts = sees and processor.chat_template
        renderer = processor if in_parts else tokenizer
        turn = [
            {"role": "user", "content": [{"type": "text", "text": prompt}] if in_parts else prompt}
        ]
        return str(renderer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False))

    artifacts.clear(folder)
    processor.save_pretrained(folder)
    config.save_pretrained(folder)
    artifacts.write_record(
        folder / embedder.SETTINGS,
        **{kind: whole(getattr(prompts, kind)) for kind in ("text", "image", "composed")},
        # OPT may project its last states down.
        width=getattr(config, "word_embed_proj_dim", config.get_text_config().hidden_size),
        image_token_id=config.image_token_id if sees else None,
    )
    artifacts.write_manifest(folder)


def read_prompter(folder: Path) -> Prompter:
    """Returns the `Prompter` that `write_prompter` stored."""
    artifacts.read_manifest(folder)
    return Prompter(folder, pins.may_run_code())


def _processor(checkpoint: Path, config: PreTrainedConfig) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=pins.may_run_code())
        pictures = processor.image_processor
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(
            f"no image processor in {checkpoint} ({first_line(error)}). "
            "Save it beside the model with `processor.save_pretrained`."
        ) from error
    if hasattr(pictures, "do_image_splitting"):  # Tiles would cost up to 17 times as much.
        pictures.do_image_splitting = False
    if getattr(processor, "patch_size", 0) is None:  # Older LLaVA repositories leave these out.
        processor.patch_size = config.vision_config.patch_size
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
        processor.num_additional_image_tokens = int("clip" in config.vision_config.model_type)
    return processor


def write_triplets(
    folder: Path, prompter: Prompter, parts: dict[str, list[Triplet]], seqlen: int | None
) -> None:
    """Stores each distinct sentence as one example, and each triplet as a row of their numbers.

    With `seqlen`, sentences are cut to so many tokens.
    """
    folder.mkdir(parents=True, exist_ok=True)
    sentences = {}
    for part, rows in parts.items():
        distinct = dict.fromkeys(text for row in rows for text in row if text)
        numbers = {text: number for number, text in enumerate(distinct)} | {"": NO_NEGATIVE}
        np.save(folder / f"{part}.rows.npy", [[numbers[text] for text in row] for row in rows])
        sentences[part] = (example(prompter.text(prompter.plain(t, seqlen))) for t in distinct)
    with refusing_long_texts("data.source", " Or set data.seqlen, to tune on each text's start."):
        examples.write(folder, sentences)


@contextmanager
def refusing_long_texts(place: str, advice: str = "") -> Iterator[None]:
    """Makes a text beyond the context a `UserError`, which the exported `Embedder` cannot raise."""
    try:
        yield
    except embedder.TooLongError as error:
        raise UserError(f"in {place}, {error}{advice}") from error


def read_triplets(folder: Path, part: str) -> tuple[examples.Examples, NDArray[np.int64]]:
    """Returns a part's sentences, and its triplets as [triplets, 3] of their numbers."""
    return examples.read(folder, part), np.load(folder / f"{part}.rows.npy")


def example(tokens: list[int]) -> examples.Example:
    """Returns an example that scores its last position, whose hidden state is the embedding."""
    return examples.Example(np.array(tokens, np.int32), np.arange(len(tokens)) == len(tokens) - 1)
