"""A model that is read block by block computes what the whole one does."""

import gc
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn

from stages.core.model import blocks, loading, streaming

TOKENS = torch.arange(5, 45)[None]


def is_mapped(tensor):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith(".safetensors")]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


@pytest.mark.parametrize(
    ("architecture", "dtype", "overrides"),
    [
        ("llama", torch.bfloat16, {}),
        ("qwen2", torch.float16, {}),
        ("gpt2", torch.float32, {}),
        ("gemma3_text", torch.bfloat16, {"hidden_size": 96, "head_dim": 16}),  # √96 is a buffer.
    ],
)
@pytest.mark.parametrize("norms_in_fp32", [False, True])
def test_it_gives_the_logits_of_the_whole_model_in_fp32(
    tmp_path, architecture, dtype, overrides, norms_in_fp32
):
    saved = tiny.model(architecture, **overrides)
    for weight in saved.parameters():
        exact = weight.data + 0.1 * torch.randn_like(weight)
        weight.data = exact if norms_in_fp32 and weight.ndim == 1 else exact.to(dtype)
    saved.save_pretrained(tmp_path, max_shard_size="40KB")

    mapped = loading.load_mapped(tmp_path)
    assert architecture == "gpt2" or all(map(is_mapped, mapped.parameters()))
    expected = loading.load(tmp_path)(TOKENS).logits
    torch.testing.assert_close(streaming.stream(mapped)(TOKENS).logits, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("resident", [0, 1])
def test_only_the_resident_blocks_and_one_more_are_in_memory(tmp_path, resident):
    def count(*_):
        alive = [w for w in gc.get_objects() if type(w) is nn.Parameter]
        seen.append(sum(w.shape == (64, 136) and w.dtype == torch.float32 for w in alive))

    tiny.model(num_hidden_layers=4, intermediate_size=136).bfloat16().save_pretrained(tmp_path)
    model, seen = loading.load_mapped(tmp_path), []
    for block in blocks.find(model).values():
        block.mlp.register_forward_hook(count)
    gc.collect()
    size = 4 * sum(weight.numel() for weight in block.parameters())
    streaming.stream(model, resident_bytes=resident * size)(TOKENS)
    assert len(seen) == 4 and max(seen) == resident + 1
