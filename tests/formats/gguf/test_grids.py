"""Each of llama.cpp's grids against the `gguf` package, which unpacks them."""

import gguf
import pytest
import torch
from emulated_gpu import GPU, emulated
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.core.formats.gguf import packing
from stages.core.formats.gguf.codebooks import CODEBOOK_GRIDS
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
    inputs = hessian.ldl(rows.T @ rows, 0.01, None, ldlq.group_to_keep(grid), vector=grid.vector)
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
    theirs, ours = ((by_gptq(weight, g, torch.eye(1024)) - weight).norm() for g in (even, grid))
    assert grid.steps == pytest.approx(even.steps * float(theirs / ours), rel=0.03)


def by_gptq(weight, grid, moment):
    inputs = hessian.ldl(moment, 1e-6, None, ldlq.group_to_keep(grid), vector=grid.vector)
    return ldlq.round_layers([weight], grid, inputs)[0].dequantize()


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_S", "IQ3_S"])
def test_a_run_takes_the_point_that_costs_least_under_its_metric(name):
    torch.manual_seed(0)
    grid, kind = GRIDS[name], getattr(gguf.quants, name)
    kind.init_grid()
    points, roots = torch.tensor(kind.grid[0, 0]), torch.randn(3, grid.vector, 12)
    metric, values = roots @ roots.mT, points.std() * torch.randn(3, grid.vector, 50)
    rounded = grid.run_rounder([torch.ones(3, 1, 50)])(values, metric)
    missed = values.mT[:, :, None] - rounded.mT.sign()[:, :, None] * points
    best = torch.einsum("tnpa,tab,tnpb->tnp", missed, metric, missed).argmin(-1)
    assert rounded.mT.abs().equal(points[best])
    flipped = (rounded * values < 0).sum(1)
    assert flipped.equal((values < 0).sum(1) % 2 * grid.has_even_signs)


@pytest.mark.parametrize("grid", CODEBOOK_GRIDS.values(), ids=CODEBOOK_GRIDS)
def test_a_codebook_gains_from_feedback_and_serves_a_huge_input(grid):
    torch.manual_seed(0)
    weight, rows = torch.randn(32, 256), torch.randn(2000, 256) @ torch.randn(256, 256)

    def loss(rounded):
        return ((rounded - weight) @ rows.T).square().sum()

    plain = round_to_nearest(weight, grid).dequantize()
    assert loss(by_gptq(weight, grid, rows.T @ rows)) < 0.7 * loss(plain)
    costs = torch.ones(256).index_fill(0, torch.tensor(77), 1e5)
    errors = (by_gptq(weight, grid, costs.diag()) - weight).square()
    assert errors[:, 77].median() < 0.05 * (plain - weight).square().median()


def test_the_search_runs_on_a_second_device(monkeypatch):
    torch.manual_seed(0)
    weight, moment, grid = torch.randn(4, 256), torch.eye(256), GRIDS["IQ3_XXS"]
    with emulated(monkeypatch):
        rounded = by_gptq(weight.to(GPU), grid, moment.to(GPU)).cpu()
    assert rounded.equal(by_gptq(weight, grid, moment))
