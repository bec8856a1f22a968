"""What each `auto` becomes."""

import pytest
import torch
from transformers import LlamaConfig, Qwen3MoeConfig

from stages.core.data import sizes

SMALL = LlamaConfig(
    hidden_size=576, num_attention_heads=9, num_hidden_layers=2, max_position_embeddings=8192
)
LARGE = LlamaConfig(hidden_size=4096, num_hidden_layers=2, max_position_embeddings=131072)
EXPERTS = Qwen3MoeConfig(
    hidden_size=2048, num_experts=128, num_experts_per_tok=8, num_hidden_layers=1
)


@pytest.mark.parametrize(
    ("config", "window", "calibration", "answer"),
    [(SMALL, 256, 40_000, 128), (LARGE, 2048, 262_144, 512), (EXPERTS, 1024, 524_288, 512)],
    ids=["135M", "8B", "30B with experts"],
)
def test_sizes_follow_the_model_and_not_the_machine(
    monkeypatch, config, window, calibration, answer
):
    for has_gpu in (False, True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda gpu=has_gpu: gpu)
        assert sizes.of(config) == sizes.Sizes(window, calibration, answer)


def test_numbers_that_the_user_sets_hold_and_no_window_passes_the_context():
    assert sizes.of(LARGE, 128, 10) == sizes.Sizes(128, 1280, 512)
    assert sizes.of(LARGE, seqlen=128).calibration == 262_144
    short = sizes.of(LlamaConfig(hidden_size=4096, max_position_embeddings=512))
    assert (short.window, short.answer) == (512, 256)
