"""A grid that is nothing like the even one goes through the real GPTQ."""

from dataclasses import dataclass

import pytest
import tiny
import torch

from stages.core.data import batches
from stages.core.model import blocks, forward, heads, streaming
from stages.core.model.spilling import Spill
from stages.core.quant import planning
from stages.core.quant.gptq import fisher, folding, hessian, ldlq, sequential
from stages.core.quant.grid import Grid, Packed, round_to_nearest, storable
from stages.core.quant.inventory import Matrix

CPU = torch.device("cpu")
TABLE = torch.tensor([-1, -0.6, -0.33, -0.1, 0.1, 0.3, 0.52, 0.8])  # uneven, and without 0
FACTORS = torch.tensor([*range(-8, 0), *range(1, 9)]).float()


def codes_of(values, scale, factor, offset):
    return torch.bucketize(
        ((values - offset) / (scale * factor)).contiguous(), (TABLE[1:] + TABLE[:-1]) / 2
    )


@dataclass(frozen=True)
class ToyWeight(Packed):
    factors: torch.Tensor

    @property
    def shape(self):
        return self.packed.shape

    def dequantize(self):
        scale, offset = self.scales.float()[..., None].chunk(2, -2)
        codes = self.packed.long().view(*self.factors.shape, -1)
        return (TABLE[codes] * (scale * self.factors[..., None]) + offset).flatten(-2)

    def parts(self, name):
        return {f"{name}/{key}": part for key, part in vars(self).items()}


@dataclass(frozen=True)
class ToyGrid(Grid):
    """Two groups share a scale in fp16. Each has a signed integer factor, and a float offset."""

    group_size: int
    bits = 3

    def label(self, width):
        return "toy"

    def bytes(self, elements):
        return elements * 3 // 8 + elements // self.group_size * 4

    def shared(self, groups, costs):
        largest = groups.unflatten(-2, (-1, 2)).abs().amax((-1, -2))
        return [storable(largest / 8).repeat_interleave(2, -1)[..., None]]

    def span(self, groups):
        (scale,) = self.shared(groups, None)
        factor = (groups.abs().amax(-1, keepdim=True) / scale).round().clamp(1, 8)
        return scale, factor, groups.mean(-1, keepdim=True).half().float()

    def fit(self, groups, costs, shared, count):
        offset = groups.mean(-1, keepdim=True).half().float()
        tried = torch.broadcast_tensors(shared[0], FACTORS.view(-1, 1, 1, 1), offset)
        errors = ((self.rounder(tried)(groups) - groups).square() * costs).sum(-1, keepdim=True)
        return [part.gather(0, errors.topk(count, 0, largest=False).indices) for part in tried]

    def rounder(self, levels):
        scale, factor, offset = levels
        return lambda values: TABLE[codes_of(values, *levels)] * (scale * factor) + offset

    def pack(self, groups, levels):
        scale, factor, offset = (part[..., 0] for part in levels)
        codes = codes_of(groups, *levels).flatten(-2).byte()
        return ToyWeight(codes, torch.cat([scale, offset], -1).half(), factor.to(torch.int8))

    def take_parts(self, stored, name):
        return ToyWeight(*(stored.pop(f"{name}/{key}") for key in ("packed", "scales", "factors")))


@pytest.mark.parametrize("group_size", [16, 160])  # fitted in their turn, and beforehand
def test_what_is_packed_is_what_gptq_rounded_to_under_the_scales_fixed_first(
    monkeypatch, group_size
):
    torch.manual_seed(0)
    grid, weight, rows = ToyGrid(group_size), torch.randn(37, 320), torch.randn(400, 320)
    inputs = hessian.ldl(rows.T @ rows, 0.01, None, ldlq.group_to_keep(grid))
    outputs = hessian.ldl(rows[:50, :37].T @ rows[:50, :37], 0.01)
    real, rounded = ldlq._round_matrix, []
    monkeypatch.setattr(ldlq, "_round_matrix", lambda *a: rounded.append(real(*a)) or rounded[0])
    (found,) = ldlq.round_layers([weight], grid, inputs, [outputs])

    assert torch.equal(found.dequantize(), rounded[0])
    (fixed,) = grid.shared(weight.view(37, -1, group_size), None)
    assert torch.equal(found.scales.chunk(2, 1)[0].float(), fixed[..., 0])
    assert found.factors.min() < 0 < found.factors.max()


@torch.no_grad()
def test_on_a_whole_model_it_beats_its_own_plain_rounding(tmp_path):
    model, grid = tiny.model("qwen2"), ToyGrid(16)
    batch = batches.collate(tiny.random_examples([48] * 40), range(40), CPU)
    tokens = batches.collate(tiny.random_examples([48] * 8, seed=1), range(8), CPU).tokens
    grids = {f"{name}.weight": grid for name in blocks.linear_layers(model)}
    stack, folds = blocks.capture(model, [batch]), folding.find(model, batch, CPU)
    fisher.measure(stack, heads.verified(model, batch), Spill(tmp_path, CPU))

    fed = {
        "lm_head.weight": sequential.round_head(
            model.lm_head.weight, grid, tmp_path, CPU
        ).dequantize
    }
    results = sequential.round_blocks(stack, tmp_path, grids, folds, Spill(tmp_path, CPU))
    for _, matrices, vectors in results:
        fed |= {name: packed.dequantize for name, packed in matrices.items()}
        fed |= {name: vector.clone for name, vector in vectors.items()}
    plain = {name: round_to_nearest(model.get_parameter(name), grid).dequantize for name in grids}

    def error(weights):
        logits = streaming.stream(tiny.model("qwen2"), weights)(tokens).logits
        return forward.relative_error(logits, model(tokens).logits)

    assert fed.keys() > grids.keys() and error(fed) < 0.75 * error(plain)


def test_the_plan_can_price_it():
    matrix = Matrix(8, 256, "linear", "w", kl=[[1.0] * 4, [2.0] * 4])
    options = [planning.Option({"w": g}, g.bytes(8 * 256)) for g in (ToyGrid(16), ToyGrid(32))]
    plan = planning.make(planning.Menu("gptq", 0, [options], room=1100), {"w": matrix})
    assert (plan.grids, plan.size_bytes) == ({"w": ToyGrid(32)}, 8 * 256 // 2)
    assert plan.kl == pytest.approx((15 / 7) ** 2)
