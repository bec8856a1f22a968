"""The emulated GPU's memory and counts, on which other tests rely."""

import pytest
import torch
from emulated_gpu import GPU, emulated

from stages.core.model import devices


def test_memory_is_held_while_a_tensor_lives_and_ends_at_the_cap(monkeypatch):
    with emulated(monkeypatch, cap=10_000) as gpu:
        first = torch.ones(1000).to(GPU)
        view, second = first[:10], first + 1
        assert devices.free_bytes(GPU) == 2000
        with pytest.raises(torch.OutOfMemoryError):
            first * second
        assert second.cpu().sum() == 2000  # A copy to the host needs no room.
        del first, second
        assert devices.free_bytes(GPU) == 6000
        del view
        assert devices.free_bytes(GPU) == 10_000 and gpu.costs["peak"] == 8000


def test_products_and_traffic_are_counted_where_they_happen(monkeypatch):
    with emulated(monkeypatch) as gpu:
        left, right = torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(3, 5, dtype=torch.bfloat16)
        left.to(GPU) @ right.to(GPU)
        assert (gpu.costs["read"], gpu.costs["written"]) == (42, 20)
        left @ right[:, :1]
        assert (gpu.costs["products_bf16"], gpu.costs["host_products"]) == (30, 6)
