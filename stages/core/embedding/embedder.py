"""Embeds texts and images with an exported model.

This file is copied beside the model, and needs only OpenVINO, Transformers and Pillow.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers import AutoProcessor, AutoTokenizer

SETTINGS, LANGUAGE, VISION = "embedding.json", "language_model.xml", "vision_model.xml"
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
Picture = str | Path | Image.Image
Vectors = NDArray[np.float32]


class Prompter:
    """Wraps texts and images in the prompts that ask for one word."""

    def __init__(self, folder: str | Path, trust_remote_code: bool = False) -> None:
        self.settings = json.loads(Path(folder, SETTINGS).read_text(encoding="utf-8"))
        self.sees = self.settings["image_token_id"] is not None
        loader = AutoProcessor if self.sees else AutoTokenizer
        self.processor = loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor

    def text(self, text: str) -> list[int]:
        """Returns the tokens of the prompt for `text`."""
        prompt = self.settings["text"].replace("<text>", self._cut(text))
        return list(self.tokenizer.encode(prompt, add_special_tokens=False))

    def image(self, image: Picture, text: str | None, subject: str) -> tuple[list[int], Vectors]:
        """Returns the tokens of the prompt for `image`, and its pixels."""
        if not self.sees:
            raise ValueError("this is a language model, which cannot embed images")
        prompt = self.settings["image" if text is None else "composed"]
        prompt = prompt.replace("<image>", str(self.processor.image_token))
        prompt = prompt.replace("<subject>", subject).replace("<text>", self._cut(text or ""))
        opened = image if isinstance(image, Image.Image) else Image.open(image)
        upright = ImageOps.exif_transpose(opened).convert("RGBA")
        flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
        made = self.processor(
            text=[prompt],
            images=[flat.convert("RGB")],
            add_special_tokens=False,
            return_tensors="pt",
        )
        return made["input_ids"][0].tolist(), made["pixel_values"].numpy()

    def _cut(self, text: str) -> str:
        """Without special tokens, which would be taken for an image or for the end of a turn."""
        tokens = self.tokenizer.encode(text.strip(), add_special_tokens=False, verbose=False)
        kept = [token for token in tokens if token != self.settings["image_token_id"]]
        cut = self.tokenizer.decode(
            kept[: self.settings["seqlen"]],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        return str(cut).strip()


class Embedder:
    """Each method returns one unit vector for each item, so that a product is a cosine."""

    def __init__(
        self, folder: str | Path, device: str = "CPU", trust_remote_code: bool = False
    ) -> None:
        import openvino

        self.prompter = Prompter(folder, trust_remote_code)
        names = [LANGUAGE, VISION] if self.prompter.sees else [LANGUAGE]
        self._parts = {n: openvino.compile_model(Path(folder, n), device, EXACT) for n in names}

    def texts(self, texts: Sequence[str], batch_size: int = 32) -> Vectors:
        """Returns [texts, width]."""
        rows = [self.prompter.text(text) for text in texts]
        order = np.argsort([len(row) for row in rows], kind="stable")
        found = np.empty((len(rows), self.prompter.settings["width"]), np.float32)
        for start in range(0, len(rows), batch_size):
            chosen = order[start : start + batch_size]
            found[chosen] = self._embed([rows[index] for index in chosen], None)
        return _unit(found)

    def images(
        self, images: Sequence[Picture], texts: Sequence[str] | None = None, subject: str = "image"
    ) -> Vectors:
        """Returns [images, width]. With `texts`, each image is embedded as its text changes it."""
        found = np.empty((len(images), self.prompter.settings["width"]), np.float32)
        for index, image in enumerate(images):
            tokens, pixels = self.prompter.image(image, texts[index] if texts else None, subject)
            found[index] = self._embed([tokens], pixels)[0]
        return _unit(found)

    def _embed(self, rows: list[list[int]], pixels: Vectors | None) -> Any:
        mask = np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(rows)
        features = np.zeros((1, self.prompter.settings["width"]), np.float32)
        if pixels is not None:
            features = self._parts[VISION](pixels)[0]
        return self._parts[LANGUAGE]([tokens, mask.astype(np.int64), features])[0]


def _unit(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
