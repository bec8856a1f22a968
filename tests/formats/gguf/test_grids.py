"""Each of llama.cpp's grids against the `gguf` package, which unpacks them."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.core.formats.gguf import packing
from stages.core.formats.gguf.grids import GRIDS
from stages.core.quant.gptq import hessian, ldlq
from stages.core.quant.grid import round_to_nearest
from stages.core.quant.tensor import Scheme

SHAPES = {
    "normal": lambda w: w,
    "heavy tails": lambda w: w**3,
    "positive": lambda w: w.abs() + 1,
    "negative": lambda w: -w.abs(),
    "mostly 0": lambda w: w * (torch.arange(w.shape[1]) % 100 == 0),
    "0": torch.zeros_like,
}


def unpacked(weight):
    kind = gguf.GGMLQuantizationType[weight.scheme.name]
    expected = torch.tensor(gguf.dequantize((held := packing.rows(weight)).numpy(), kind))
    assert packing.decoded(held, weight.scheme).equal(weight.dequantize())
    return expected


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
@settings(max_examples=8)
@given(st.integers(0, 2**16), st.sampled_from(list(SHAPES)), st.sampled_from([1e-7, 0.02, 30.0]))
def test_what_is_packed_is_exactly_what_gptq_rounded_to(grid, seed, shape, size):
    torch.manual_seed(seed)
    weight, rows = size * SHAPES[shape](torch.randn(5, 512)), torch.randn(600, 512)
    inputs = hessian.ldl(rows.T @ rows, 0.01, None, ldlq.group_to_keep(grid))
    outputs = hessian.ldl(rows[:9, :5].T @ rows[:9, :5], 0.01)
    real, rounded = ldlq._round_matrix, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ldlq, "_round_matrix", lambda *a: rounded.append(real(*a)) or rounded[0])
        (found,) = ldlq.round_layers([weight], grid, inputs, [outputs])
    assert torch.equal(unpacked(found), rounded[0]) and torch.equal(found.dequantize(), rounded[0])
    assert packing.rows(found).numel() == grid.bytes(weight.numel())
    rescaled = found.rescaled(torch.rand(5) + 0.5)  # as a fold of column scales leaves it
    assert torch.equal(unpacked(rescaled), rescaled.dequantize())


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_the_plan_prices_it_by_its_real_error(grid):
    torch.manual_seed(0)
    weight, even = 0.03 * torch.randn(64, 1024), Scheme(4, 32, False)
    groups = weight.view(64, -1, 32)
    fitted = even.pack(groups, [part[0] for part in even.fit(groups, torch.ones(32, 32), (), 1)])
    theirs, own = (
        (w.dequantize() - weight).norm() for w in (fitted, round_to_nearest(weight, grid))
    )
    assert grid.steps == pytest.approx(even.steps * float(theirs / own), rel=0.03)
