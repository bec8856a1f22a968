"""Tiny random vision-language models, for the embedding recipe."""

from pathlib import Path

import tiny
import torch
import transformers
import yaml

from stages.core.pipeline import artifacts

STAGES = [
    f"embed.{n}" for n in yaml.safe_load((tiny.ROOT / "embed/dvc.yaml").read_text())["stages"]
]
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "initializer_range": 0.1}


def save(folder, kind):
    if kind not in ("llava", "smolvlm"):
        return tiny.save(folder, kind)
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    shared = {"text_config": tiny.model().config, "vision_config": _VISION}
    shared["image_token_id"] = tokenizer.convert_tokens_to_ids("<image>")
    if kind == "llava":
        config = transformers.LlavaConfig(**shared)
        pictures = transformers.CLIPImageProcessor(size=32, crop_size=32)
        processor = transformers.LlavaProcessor(pictures, tokenizer)
    else:
        config = transformers.Idefics3Config(**shared, scale_factor=2, pad_token_id=1)
        edge = {"longest_edge": 32}
        pictures = transformers.Idefics3ImageProcessor(size=edge, max_image_size=edge)
        processor = transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=4)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def column(curve, name):
    return [row[name] for row in artifacts.read_curve(Path(f"out/adapter/{curve}.csv"))]
