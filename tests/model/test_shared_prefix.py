"""A batch whose examples begin alike runs that beginning once, with the same result."""

from dataclasses import replace

import families
import numpy as np
import pytest
import tiny
import torch

from stages.core.data import batches, examples
from stages.core.model import forward, loading

SHARING = {"llama", "qwen2", "qwen3", "phi3", "qwen3_moe", "gpt_oss", "gemma3"}


def alike():
    """One example is all prefix, and the prefix is scored in part."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(2, 300, 40)
    rows = (np.append(prefix, generator.integers(2, 300, rest)) for rest in (7, 3, 0, 5))
    joined = examples.join(
        examples.Example(row.astype(np.int32), np.arange(len(row)) >= 38) for row in rows
    )
    return next(batches.for_rank(joined, range(4), 4, torch.device("cpu"), 0, 1))[0]


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, *families.TEXT, *families.MULTIMODAL])
def test_states_and_gradients_are_those_of_separate_rows(name, tmp_path):
    if name in families.MULTIMODAL:
        model = loading.load_mapped(families.save(tmp_path, name)).float()
    else:
        model = tiny.model(name) if name in tiny.ARCHITECTURES else families.model(name)
    table, shapes, results = model.get_input_embeddings(), [], []
    table.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    table.requires_grad_(True)
    for batch in (alike(), replace(alike(), shared=0)):
        hidden = forward.hidden_states(model, batch)
        results.append([hidden, *torch.autograd.grad(hidden.sin().sum(), table.weight)])
    for shared, separate in zip(*results, strict=True):
        assert (shared - separate).norm() < 1e-4 * separate.norm()
    assert shapes[0] == (1, 68) or name not in SHARING
