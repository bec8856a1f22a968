"""GPTQ's arithmetic against its slow twins."""

import pytest
import torch

from stages.core.formats.gguf.grids import GRIDS
from stages.core.model import heads
from stages.core.quant.gptq import hessian, ldlq
from stages.core.quant.gptq.fisher import fisher_gradient
from stages.core.quant.gptq.hessian import SecondMoment, ldl
from stages.core.quant.tensor import Scheme


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def moment(width, samples=300):
    rows = torch.randn(samples, width).double() @ torch.randn(width, width).double()
    return rows.T @ rows


def on_levels(weight, scheme, levels, inputs, outputs):
    bands = ldlq._Bands([len(weight)], [outputs])
    return ldlq._round_on_levels(
        weight, scheme, levels, inputs, ldlq._metrics(inputs, inputs.run), bands
    )


def fast(weight, inputs, outputs):
    """Returns multiples of 0.4."""
    levels = [torch.full_like(weight[:, :1, None], number) for number in (0.4, -8)]
    scheme = Scheme(4, weight.shape[1], True)
    return (on_levels(weight, scheme, levels, inputs, outputs) / 0.4).round()


def nearest(values):
    return (values / 0.4).round().clamp(-8, 7)


@pytest.mark.parametrize("shape", [(5, 100), (40, 64), (1, 7)])
def test_without_output_statistics_it_is_the_papers_gptq(shape):
    weight, hessian = torch.randn(shape).double(), moment(shape[1])
    rounded_fast = fast(weight, ldl(hessian, 0.01), ldl(torch.eye(shape[0]).double(), 0))

    inverse = (hessian + 0.01 * hessian.diag().mean() * torch.eye(shape[1])).inverse()
    for column in hessian.diag().argsort(descending=True):
        codes = nearest(weight[:, column])
        assert torch.equal(rounded_fast[:, column], codes)
        shares = inverse[column] / inverse[column, column]
        weight = weight - torch.outer(weight[:, column] - 0.4 * codes, shares)
        inverse = inverse - torch.outer(inverse[:, column], shares)


@pytest.mark.parametrize("shape", [(37, 70), (16, 32), (50, 20)])
def test_tiles_equal_rounding_one_element_at_a_time(shape):
    weight = torch.randn(shape).double()
    outputs, inputs = (hessian.ldl(moment(width), 0.01) for width in shape)
    band = torch.arange(shape[0]) // -(-shape[0] // ldlq._BANDS)
    down = (outputs.upper.T * (band[:, None] == band)).inverse() @ outputs.upper.T

    ordered = weight[outputs.order][:, inputs.order]
    codes, errors = torch.zeros(2, *shape).double()
    for row in range(shape[0]):
        for column in range(shape[1]):
            passed = down[row] @ errors @ inputs.upper[:, column]
            codes[row, column] = nearest(ordered[row, column] + passed)
            errors[row, column] = ordered[row, column] - 0.4 * codes[row, column]
    assert torch.equal(fast(weight, inputs, outputs)[outputs.order][:, inputs.order], codes)


@pytest.mark.parametrize(
    "scheme", [Scheme(4, 32, False), Scheme(4, 16, True), Scheme(8, 160, True)]
)
def test_layers_together_equal_each_alone_and_the_plain_loop_on_their_grids(scheme):
    weights = [torch.randn(rows, 160).double() for rows in (40, 7, 33)]
    inputs = ldl(moment(160), 0.01, None, ldlq.group_to_keep(scheme))
    outputs = [ldl(moment(len(matrix)), 0.01) for matrix in weights]
    together = ldlq.round_layers(weights, scheme, inputs, outputs)
    for weight, rows, rounded_fast in zip(weights, outputs, together, strict=True):
        (alone,) = ldlq.round_layers([weight], scheme, inputs, [rows])
        assert torch.equal(rounded_fast.dequantize(), alone.dequantize())
        fixed = on_levels(
            weight, scheme, [part.double() for part in rounded_fast.grid()], inputs, rows
        )
        assert torch.equal(rounded_fast.dequantize(), fixed.float())


def test_runs_of_columns_equal_the_block_form_and_lose_little():
    weight, h = torch.randn(64, 256).double(), moment(256, 2000)
    inputs, plain = ldl(h, 0.01), ldl(torch.eye(64).double(), 0)
    singly = fast(weight, inputs, plain)
    rounded_fast = fast(weight, blocked := inputs.in_runs(4), plain)

    ordered, errors = weight[:, inputs.order], torch.zeros_like(weight)
    for run in torch.arange(256).split(4):
        codes = nearest(ordered[:, run] + errors @ blocked.upper[:, run])
        assert torch.equal(rounded_fast[:, inputs.order[run]], codes)
        errors[:, run] = ordered[:, run] - 0.4 * codes
    losses = [((e := weight - 0.4 * codes) @ h @ e.T).trace() for codes in (rounded_fast, singly)]
    assert losses[0] < 1.03 * losses[1]


def test_a_wide_layer_whose_neighbours_are_alike_loses_nothing_to_runs():
    heads = torch.block_diag(*(moment(16, 20) for _ in range(64))).float()
    weight, inputs = torch.randn(64, 1024), ldl(heads, 0.01, None, 16)
    (rounded,) = ldlq.round_layers([weight], Scheme(4, 16, False), inputs)
    metrics, bands = ldlq._metrics(inputs, 1), ldlq._Bands([64], [])
    singly = ldlq._fit_in_turn(weight, Scheme(4, 16, False), [], inputs, metrics, bands)[0]
    assert torch.equal(rounded.dequantize(), singly)


@pytest.mark.parametrize(
    "scheme", [Scheme(4, 32, False), Scheme(8, 256, True), GRIDS["Q4_K"], GRIDS["IQ3_XXS"]]
)
def test_experts_together_equal_each_alone(scheme):
    weights, group = torch.randn(3, 40, 256), ldlq.group_to_keep(scheme)
    h, g = (torch.stack([moment(width).float() for _ in weights]) for width in (256, 40))
    tokens = torch.tensor([100.0, 400, 1600])

    def rounded(weight, h, g, tokens):
        inputs = hessian.of_inputs(h, tokens, group, scheme.vector)
        outputs = [hessian.of_outputs(g, tokens, weight)]
        return ldlq.round_layers([weight], scheme, inputs, outputs)[0].dequantize()

    alone = torch.stack(list(map(rounded, weights, h, g, tokens.int().tolist())))
    assert (rounded(weights, h, g, tokens) == alone).float().mean() > 0.97  # but for float noise


def test_factors_of_scaled_channels_and_the_stored_triangle_equal_the_plain_ones():
    whole, scales = moment(24), torch.rand(24).double() + 0.5
    rounded_fast = ldl(whole, 0, None, 8).divided(scales)
    assert all(len(set(group.tolist())) == 1 for group in rounded_fast.order.view(3, 8) // 8)
    rebuilt = (rounded_fast.upper * rounded_fast.pivots[rounded_fast.order]) @ rounded_fast.upper.T
    expected = hessian.permuted(
        whole / scales / scales[:, None], rounded_fast.order, rounded_fast.order
    )
    torch.testing.assert_close(rebuilt, expected)
    torch.testing.assert_close(hessian.from_triangle(hessian.triangle(whole)), whole)


def test_each_side_lowers_the_loss():
    weight, g, h = 0.7 * torch.randn(64, 64).double(), moment(64), moment(64)

    def loss(outputs, inputs):
        codes = fast(weight, hessian.ldl(inputs, 0.01), hessian.ldl(outputs, 0.01))
        error = weight - 0.4 * codes
        return (error.T @ g @ error @ h).trace()

    plain = torch.eye(64).double()
    assert loss(g, h) < 0.7 * loss(plain, h) < 0.49 * loss(plain, plain)


@pytest.mark.parametrize("damping", [0, 0.01])
@pytest.mark.parametrize("rank", [0, 1, 5])
def test_singular_moments_give_codes_in_range(rank, damping):
    singular = moment(32, samples=rank).float()
    singular[3] = singular[:, 3] = 0
    feedback = hessian.ldl(singular, damping)
    weight = torch.randn(32, 32)
    codes = fast(weight, feedback, feedback)
    assert codes.min() >= -8 and codes.max() <= 7
    assert codes[3, 3] == nearest(weight[3, 3])  # A dead channel is rounded plainly.


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_search_spends_its_levels_on_the_costly_columns(symmetric):
    groups = torch.randn(200, 2, 32)
    groups[0], groups[1], groups[2] = 0, groups[1].abs(), -groups[2].abs()
    costs = torch.ones(2, 32)
    costs[:, :4] = 100

    def error(known):
        fitted = Scheme(4, 32, symmetric).fit(groups, known, (), 1)
        assert torch.equal(fitted.step, fitted.step.half().float()) and (fitted.step > 0).all()
        assert set(fitted.low.unique().tolist()) <= set([-8, -7] if symmetric else range(-15, 1))
        levels = (groups / fitted.step).round().clamp(fitted.low, fitted.low + 15) * fitted.step
        return ((levels - groups).square() * costs).sum()

    assert error(costs) < 0.8 * error(torch.ones(2, 32))


def test_trying_the_finalists_with_feedback_lowers_the_loss(monkeypatch):
    weight, h = torch.randn(512, 64), moment(64).float()

    def loss():
        (rounded_fast,) = ldlq.round_layers(
            [weight], Scheme(4, 32, False), hessian.ldl(h, 0.01, None, 32)
        )
        error = rounded_fast.dequantize() - weight
        return (error @ h @ error.T).trace()

    tried = loss()
    monkeypatch.setattr(ldlq, "_FINALISTS", 1)
    assert tried < 0.95 * loss()


@pytest.mark.parametrize("width", [7, 192, 400])
def test_the_second_moment_equals_the_plain_product(width):
    rows, total = torch.randn(50, width), SecondMoment(width, torch.device("cpu"))
    for part in rows.split(20):
        total.add(part)
    torch.testing.assert_close(total.total(), rows.T @ rows)


@pytest.mark.parametrize("labels", [12, 1500])
def test_the_random_gradient_has_the_fisher_information_as_its_covariance(labels):
    head = heads.Head(torch.randn(labels, 4), torch.randn(labels), softcap=3.0)
    hidden = torch.randn(4)
    p = head(hidden).softmax(-1)
    fisher = torch.autograd.functional.hessian(lambda h: -p @ head(h).log_softmax(-1), hidden)
    drawn = fisher_gradient(hidden.expand(40_000, 4), head, 2 * torch.rand(40_000 + labels) - 1)
    assert (drawn.T @ drawn / len(drawn) - fisher).norm() < 0.05 * fisher.norm()
