"""Writes mmproj.gguf, the file from which llama.cpp takes a model's towers for images and sound.

No stage scores a tower, so its matrices stay in 16 bits. No rounding or tuning changes it, so it is
written before them, and each export links to it.
"""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, PreTrainedConfig, PreTrainedTokenizerBase

from stages.core.data import rendering, tokenization
from stages.core.errors import UserError, first_line
from stages.core.formats.format import Export
from stages.core.formats.gguf import ollama
from stages.core.formats.gguf.towers import ACTIVATIONS, TOWERS, Tower
from stages.core.model import loading
from stages.core.pipeline import artifacts, pins

FILE = "mmproj.gguf"
_NOTES = "mmproj.json"
_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# llama-server makes up the middle of its marker anew whenever it starts.
_FRAMED = (
    "{{%- if '<__media' in framed -%}}"
    "{{%- set marker = '<__media' ~ framed.split('<__media')[1].split('__>')[0] ~ '__>' -%}}"
    "{{{{ framed.replace({old}, {new}) }}}}{{%- else -%}}{{{{ framed }}}}{{%- endif -%}}"
)


def carried(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> list[Tower]:
    """Returns the model's towers that llama.cpp can run. Any other is named as left out."""
    return [
        tower
        for tower in TOWERS.get(config.model_type, ())
        if tower.config(config)
        and tower.fits(config)
        and tokenizer.get_added_vocab().keys() >= set(tower.tokens)
    ]


def require(checkpoint: Path) -> None:
    """Returns if the checkpoint says how images are prepared for its tower. It reads no weights."""
    if loading.load_config(checkpoint).model_type in TOWERS:
        _image_processor(checkpoint)


def frame_images(tokenizer: PreTrainedTokenizerBase, checkpoint: Path) -> None:
    """Makes the chat template put an image in the text that Transformers' processor gives it."""
    template = tokenizer.chat_template
    for tower in carried(loading.load_config(checkpoint), tokenizer):
        if template and tower.framing:
            tokenizer.chat_template = (
                {name: _framed(text, *tower.framing) for name, text in template.items()}
                if isinstance(template, dict)
                else _framed(template, *tower.framing)
            )


def _framed(template: str, *framing: str) -> str:
    old, new = (" ~ marker ~ ".join(map(json.dumps, text.split("{}"))) for text in framing)
    whole = rendering.opened("{%- set framed %}", template.removesuffix("\n"))
    return whole + "{{ '' }}{% endset %}" + _FRAMED.format(old=old, new=new)


def prepare(checkpoint: Path, folder: Path) -> None:
    """Writes the file into `folder`, if the model has a tower that llama.cpp can run."""
    config = loading.load_config(checkpoint)
    if not loading.is_multimodal(config):
        return
    if not (towers := carried(config, tokenizer := tokenization.load_tokenizer(checkpoint))):
        return
    model, images = loading.load_mapped(checkpoint, towers=True), _image_processor(checkpoint)
    writer, written = gguf.GGUFWriter(folder / FILE, "clip"), []
    writer.add_type(gguf.GGUFType.MMPROJ)
    for tower in towers:
        _describe(writer, tower, config, images, is_alone=len(towers) == 1)
        for source, weight in model.base_model.state_dict().items():
            if source.partition(".")[0] in tower.modules:
                layer = model.base_model.get_submodule(source.rpartition(".")[0])
                for name, values in _held(_renamed(source, tower), weight, config).items():
                    _add(writer, name, values, isinstance(layer, nn.Linear))
                written.append(f"{model.base_model_prefix}.{source}")
        for name, token in tower.embedded.items():
            vector = model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(token)]
            _add(writer, name, vector, is_linear=False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for_card = {
        "kinds": [tower.kind for tower in towers],
        "hears": any(tower.sense == "audio" for tower in towers),
        "in_ollama": all(tower.in_ollama for tower in towers),
        "size_mb": (folder / FILE).stat().st_size / 1e6,
    }
    artifacts.write_record(folder / _NOTES, written=written, mmproj=for_card)


def deliver(export: Export) -> dict[str, Any]:
    """Adds the prepared file to a finished export. Returns notes, with what is `written`."""
    if not (export.prepared / FILE).exists():
        return {"written": []}
    artifacts.share(export.prepared / FILE, export.folder / FILE)
    notes = artifacts.read_record(export.prepared / _NOTES)
    if notes["mmproj"]["in_ollama"]:
        with (export.folder / ollama.FILE).open("a", encoding="utf-8") as modelfile:
            modelfile.write(f"FROM ./{FILE}\n")
    return notes


def _image_processor(checkpoint: Path) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(checkpoint, trust_remote_code=pins.may_run_code())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{FILE} needs the processor for images, which {checkpoint} does not describe "
            f"({first_line(error)}). Save it there with `processor.save_pretrained`."
        ) from error


def _describe(
    writer: Any, tower: Tower, config: PreTrainedConfig, images: Any, is_alone: bool
) -> None:
    writer.add_bool(f"clip.has_{tower.sense}_encoder", True)
    # The short key would hold for both senses, and some programs read no other.
    writer.add_string(f"clip{'' if is_alone else f'.{tower.sense}'}.projector_type", tower.kind)
    width = config.get_text_config().hidden_size
    for key, value in (tower.settings(config, images) | {"projection_dim": width}).items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"clip.{tower.sense}.{key}", value)
    if tower.sense == "vision":
        encoder = tower.config(config)
        activation = getattr(encoder, "hidden_act", None) or encoder.hidden_activation
        writer.add_bool(f"clip.use_{ACTIVATIONS[activation]}", True)
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        writer.add_vision_image_mean(torch.tensor(mean).float().expand(3).tolist())
        writer.add_vision_image_std(torch.tensor(std).float().expand(3).tolist())


def _renamed(name: str, tower: Tower) -> str:
    for pattern, replacement in tower.names.items():
        name = re.sub(pattern, replacement, name)
    return name


def _held(name: str, weight: Tensor, config: PreTrainedConfig) -> dict[str, Tensor]:
    """Returns the tensors of the file that stand for one weight."""
    if name == "v.patch_embd.weight" and weight.ndim == 5:  # a kernel for each of two frames
        return {name: weight[:, :, 0], f"{name}.1": weight[:, :, 1]}
    if name == "v.patch_embd.weight" and weight.ndim == 2:  # a linear layer over rows of pixels
        side = config.vision_config.patch_size
        return {name: weight.view(-1, side, side, 3).permute(0, 3, 1, 2)}
    if merger := re.fullmatch(r"(v\.deepstack\.)(\d+)(.*)", name):  # numbered as its block is
        block = config.vision_config.deepstack_visual_indexes[int(merger[2])]
        return {f"{merger[1]}{block}{merger[3]}": weight}
    if config.model_type == "mistral3" and re.search(r"attn_[qk]\.", name):
        # llama.cpp rotates neighbours together, where Transformers pairs the halves of a head.
        halves = weight.unflatten(0, (config.vision_config.num_attention_heads, 2, -1))
        return {name: halves.transpose(1, 2).flatten(0, 2)}
    if name == "mm.soft_emb_norm.weight":
        return {name: weight.float() + 1}
    if name.endswith("per_dim_scale.weight"):
        return {name: nn.functional.softplus(weight.float())}
    return {name: weight[:, 0] if "conv_dw" in name else torch.atleast_1d(weight)}


def _add(writer: Any, name: str, values: Tensor, is_linear: bool) -> None:
    """llama.cpp takes a linear layer's matrix in 16 bits, and all else in fp32."""
    narrow = torch.bfloat16 if values.dtype == torch.bfloat16 else torch.float16
    dtype = narrow if is_linear and values.ndim == 2 else torch.float32
    data = values.to(dtype).contiguous().view(torch.uint8).numpy()
    writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[_TYPES[dtype]])
