"""Embeds texts and images with an exported model.

This file is copied beside the model, and needs only OpenVINO, Transformers and Pillow.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

SETTINGS, LANGUAGE, VISION = "embedding.json", "language_model.xml", "vision_model.xml"
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
Picture = str | Path | Image.Image
Vectors = NDArray[np.float32]
_TOKENS_AT_ONCE = 8192  # in a batch, so that long texts take no more memory than short ones


class TooLongError(ValueError):
    """A text and its prompt exceed the model's context."""


class Prompter:
    """Wraps texts and images in the prompts that ask for one word. It cuts no text."""

    def __init__(self, folder: str | Path, trust_remote_code: bool = False) -> None:
        from transformers import AutoConfig, AutoProcessor, AutoTokenizer

        self.settings = json.loads(Path(folder, SETTINGS).read_text(encoding="utf-8"))
        self.sees = self.settings["image_token_id"] is not None
        loader = AutoProcessor if self.sees else AutoTokenizer
        self.processor = loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self.context = _context(config.get_text_config())
        self._encoded("")  # The first call changes the tokenizer, which threads could not share.

    def text(self, text: str) -> list[int]:
        """Returns the tokens of the prompt for `text`."""
        prompt = self.settings["text"].replace("<text>", self.plain(text))
        return self._within_context(self._encoded(prompt), text)

    def image(self, image: Picture, text: str | None, subject: str) -> tuple[list[int], Vectors]:
        """Returns the tokens of the prompt for `image`, and its pixels."""
        if not self.sees:
            raise ValueError("this is a language model, which cannot embed images")
        prompt = self.settings["image" if text is None else "composed"]
        prompt = prompt.replace("<image>", str(self.processor.image_token))
        prompt = prompt.replace("<subject>", subject).replace("<text>", self.plain(text or ""))
        made = self.processor(
            text=[prompt],
            images=[as_rgb(image)],
            add_special_tokens=False,
            return_tensors="pt",
        )
        tokens = made["input_ids"][0].tolist()
        return self._within_context(tokens, text or ""), made["pixel_values"].numpy()

    def plain(self, text: str, most_tokens: int | None = None) -> str:
        """Returns `text` without special tokens, which would pass for an image or a turn's end."""
        kept = [t for t in self._encoded(text.strip()) if t != self.settings["image_token_id"]]
        decoded = self.tokenizer.decode(
            kept[:most_tokens], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return str(decoded).strip()

    def _encoded(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _within_context(self, tokens: list[int], text: str) -> list[int]:
        if self.context and len(tokens) > self.context:
            raise TooLongError(
                f"the text that begins {text[:40]!r} has {len(tokens):,} tokens with its prompt, "
                f"and the model takes {self.context:,}. Split it, or shorten it."
            )
        return tokens


class Embedder:
    """Each method returns one unit vector for each item, so that a product is a cosine.

    Threads may share one.
    """

    def __init__(
        self, folder: str | Path, device: str = "CPU", trust_remote_code: bool = False
    ) -> None:
        import openvino

        self.prompter = Prompter(folder, trust_remote_code)
        names = [LANGUAGE, VISION] if self.prompter.sees else [LANGUAGE]
        self._parts = {n: openvino.compile_model(Path(folder, n), device, EXACT) for n in names}

    def texts(self, texts: Sequence[str], batch_size: int = 32) -> Vectors:
        """Returns [texts, width]. A text beyond the model's context raises a `ValueError`."""
        rows = [self.prompter.text(text) for text in _listed(texts)]
        vectors = np.empty((len(rows), self.prompter.settings["width"]), np.float32)
        for chosen in _batches([len(row) for row in rows], batch_size):
            vectors[chosen] = self._embed([rows[index] for index in chosen], None)
        return _unit(vectors)

    def images(
        self, images: Sequence[Picture], texts: Sequence[str] | None = None, subject: str = "image"
    ) -> Vectors:
        """Returns [images, width]. With `texts`, each image is embedded as its text changes it."""
        vectors = np.empty((len(images), self.prompter.settings["width"]), np.float32)
        changes = _listed(texts) if texts else [None] * len(images)
        for index, (image, text) in enumerate(zip(_listed(images), changes, strict=True)):
            tokens, pixels = self.prompter.image(image, text, subject)
            vectors[index] = self._embed([tokens], pixels)[0]
        return _unit(vectors)

    def _embed(self, rows: list[list[int]], pixels: Vectors | None) -> Any:
        mask = np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(rows)
        features = np.zeros((1, self.prompter.settings["width"]), np.float32)
        if pixels is not None:
            features = self._parts[VISION].infer_new_request(pixels)[0]
        # Calling a compiled model would use the one request that it keeps for all threads.
        return self._parts[LANGUAGE].infer_new_request([tokens, mask.astype(np.int64), features])[0]


def as_rgb(image: Picture) -> Image.Image:
    """Returns the picture as a viewer shows it: upright, on white, and with 8 bits a colour."""
    opened = image if isinstance(image, Image.Image) else Image.open(image)
    upright = ImageOps.exif_transpose(opened)
    if upright.mode.startswith(("I", "F")):
        upright = _in_8_bits(upright)
    white = Image.new("RGBA", upright.size, "white")
    return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Scales the levels, which Pillow would clip. In 32 bits, white is the first that fits."""
    levels = np.asarray(grey, np.float32)
    whites = [65535] if grey.mode.startswith("I;16") else [1, 255, 65535]
    white = next((level for level in whites if levels.max() <= level), None)
    if white is None or levels.min() < 0:
        raise ValueError("its grey levels are not from 0 to 65,535, so save it with 8 or 16 bits")
    is_opaque = levels != grey.info.get("transparency", -1)
    channels = np.dstack([np.rint(levels * (255 / white)), 255 * is_opaque])
    return Image.fromarray(channels.astype(np.uint8))


def _context(config: Any) -> int | None:
    """LongRoPE changes its frequencies beyond its first context, and the export keeps the first."""
    rope, first = getattr(config, "rope_parameters", None) or {}, "original_max_position_embeddings"
    if rope.get("rope_type") == "longrope":
        return int(rope.get(first) or getattr(config, first))
    return getattr(config, "max_position_embeddings", None)


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    if isinstance(items, str):
        raise TypeError("pass a list, since a string would be embedded letter by letter")
    return items


def _batches(lengths: list[int], size: int) -> Iterator[list[int]]:
    """Yields the numbers of rows of like length."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) == size or (len(batch) + 1) * lengths[index] > _TOKENS_AT_ONCE):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _unit(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
