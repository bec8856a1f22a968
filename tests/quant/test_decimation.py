"""Settling the surest weights first, against exact solutions and against columns in turn."""

import pytest
import torch

from stages.core.formats.compressed_tensors.minifloats import FP8, NVFP4
from stages.core.model import devices
from stages.core.quant.gptq import decimation, hessian, ldlq

WIDTH = 128
GRIDS = [NVFP4(4, 16, False), FP8(8, WIDTH, False)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def moment(width, decay):
    """Its eigenvalues fall as that power of their rank."""
    roots = torch.linalg.qr(torch.randn(width, width)).Q * torch.arange(1, width + 1) ** -(
        decay / 2
    )
    return roots @ roots.T


def rounded(weight, grid, h, g):
    outputs = [] if g is None else [hessian.ldl(g, 0)]
    return ldlq.round_layers([weight], grid, hessian.ldl(h, 0), outputs)[0].dequantize()


def loss(error, h, g):
    return float(((error if g is None else g @ error) @ h * error).sum())


def settled_exactly(weights, grid, levels, inputs, outputs):
    """After each round it solves for the free weights, in the whole Kronecker product."""
    (weight,), (rows,) = weights, outputs
    whole = torch.kron(*(part.inverse_moment().double().inverse() for part in (rows, inputs)))
    costs = 1 / whole.inverse().diagonal().view_as(weight)
    start, is_fixed = weight.flatten().clone(), torch.zeros_like(weight, dtype=torch.bool)
    for count in decimation._counts(WIDTH):
        nearest, margins = grid.decisions(weight.unflatten(1, (-1, grid.group_size)), levels)
        surest = (margins.flatten(1) * costs).masked_fill(is_fixed, -1).topk(count).indices
        fixed = is_fixed.scatter_(1, surest, True).flatten()
        errors = (nearest.flatten() - start).double() * fixed
        errors[~fixed] = torch.linalg.solve(whole[~fixed][:, ~fixed], -(whole @ errors)[~fixed])
        weight.copy_((start + errors).view_as(weight))


def test_the_factors_give_the_moments_inverse():
    moments = torch.stack([moment(24, 1), moment(24, 2)]).double()
    torch.testing.assert_close(
        hessian.ldl(moments, 0).inverse_moment(), moments.inverse(), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("grid", GRIDS)
def test_one_step_in_each_round_is_nearly_as_good_as_solving_exactly(grid, monkeypatch):
    weights, h, g = torch.randn(6, 6, WIDTH), moment(WIDTH, 1.2), moment(6, 1)

    def total():
        return sum(loss(rounded(weight, grid, h, g) - weight, h, g) for weight in weights)

    fast = total()
    monkeypatch.setattr(decimation, "settle", settled_exactly)
    assert fast == pytest.approx(total(), rel=0.05)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("decay", "has_outputs", "most"),
    [(1, True, 0.9), (1, False, 0.9), (2.5, True, 1), (0, False, 1.001)],
)
def test_it_beats_columns_in_turn(grid, dtype, decay, has_outputs, most, monkeypatch):
    monkeypatch.setattr(devices, "autocast_dtype", lambda _: dtype)
    weight, h = torch.randn(96, WIDTH), moment(WIDTH, decay)
    g = moment(96, 0.5) if has_outputs else None
    settled = loss(rounded(weight, grid, h, g) - weight, h, g)
    monkeypatch.setattr(decimation, "settle", lambda *_: None)
    assert settled < most * loss(rounded(weight, grid, h, g) - weight, h, g)


@pytest.mark.parametrize("grid", GRIDS)
def test_an_expert_depends_on_no_other_and_on_no_unit_of_its_moments(grid):
    weights = torch.randn(3, 32, WIDTH) * torch.tensor([1.0, 0.01, 0])[:, None, None]
    h, g = (torch.stack([moment(width, 1) for _ in weights]) for width in (WIDTH, 32))
    given, units = weights.clone(), torch.tensor([2.0**40, 2.0**-40, 1])[:, None, None]
    together = rounded(weights, grid, h * units, g * units)
    assert torch.equal(weights, given)
    assert not together[2].any()
    for weight, result, *moments in zip(weights, together, h, g, strict=True):
        alone = rounded(weight, grid, *moments)
        expected = loss(alone - weight, *moments)
        assert loss(result - weight, *moments) == pytest.approx(expected, rel=0.05)
