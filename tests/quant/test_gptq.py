"""GPTQ on whole models."""

import pytest
import tiny
import torch

from benchmarks import in_memory
from stages.core.data import batches, examples
from stages.core.errors import UserError
from stages.core.model import blocks, devices, forward, heads, loading, spilling, streaming
from stages.core.quant.gptq import fisher, sequential
from stages.core.quant.gptq.block_runner import BlockRunner
from stages.core.quant.grid import round_to_nearest
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

CPU = torch.device("cpu")
DATA = tiny.random_examples([48] * 40 + [20, 33], unscored=2)
HELD_OUT = batches.collate(tiny.random_examples([48] * 8, seed=1), range(8), CPU)
MODES = ["int4_asym", "int4_sym"]


def model(architecture="llama"):
    return loading.with_linear_layers(tiny.model(architecture))


def compress(float_model, data=DATA, device=CPU, **settings):
    settings = Compress(**{"init": "gptq", "group_size": 32} | settings)
    return in_memory.compress(float_model, data, settings, device=device)


@torch.no_grad()
def error(make, result):
    logits = streaming.stream(make(), result.replacements())(HELD_OUT.tokens).logits
    return forward.relative_error(logits, make()(HELD_OUT.tokens).logits)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_it_beats_plain_rounding_on_other_tokens(architecture):
    def make():
        return model(architecture)

    assert error(make, compress(make())) < 0.85 * error(make, compress(make(), init="rtn"))


@pytest.mark.parametrize("group_size", [32, -1])
@pytest.mark.parametrize("mode", MODES)
def test_the_artifact_and_nncfs_quantizers_have_gptqs_own_codes(monkeypatch, mode, group_size):
    def spy(*given):
        results = real(*given)
        codes.update(results[0])
        return results

    codes, real = {}, sequential._round_block
    monkeypatch.setattr(sequential, "_round_block", spy)
    result = compress(model(), mode=mode, group_size=group_size)
    with torch.no_grad():
        student = in_memory.through_quantizers(model(), result, Compress())
        student.refresh()

    assert len(codes) == 14
    for name, rounded in codes.items():
        expected = rounded.dequantize()
        assert torch.equal(result.tensors[name].dequantize(), expected), name
        torch.testing.assert_close(student.model.get_parameter(name), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_dead_channels_and_layers_and_a_single_short_sequence(mode):
    def damaged():
        made = model()
        first, second = made.model.layers
        first.input_layernorm.weight[:9] = 0
        first.mlp.up_proj.weight[::2] = 0
        second.self_attn.v_proj.weight.zero_()
        second.mlp.down_proj.weight.zero_()
        return made

    result = compress(damaged(), tiny.random_examples([3]), mode=mode)
    assert error(damaged, result) < 1.5 * error(damaged, compress(damaged(), init="rtn", mode=mode))
    assert not result.tensors["model.layers.1.self_attn.v_proj.weight"].dequantize().any()


def test_a_weight_beyond_fp16_is_refused_by_its_name():
    damaged = model()
    damaged.model.layers[1].mlp.down_proj.weight[0, 0] = 1e7
    with pytest.raises(UserError, match=r"down_proj holds 1e\+07, which is beyond fp16"):
        compress(damaged, tiny.random_examples([16]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tokens_that_no_scored_position_sees_do_not_count(monkeypatch, dtype):
    monkeypatch.setattr(devices, "autocast_dtype", lambda _: dtype)

    def with_tail(token):
        rows = [examples.Example(DATA[i].tokens.copy(), DATA[i].scored.copy()) for i in range(8)]
        for row in rows:
            row.tokens[30:], row.scored[30:] = token, False
        return compress(model(), examples.join(rows)).parts()

    torch.testing.assert_close(with_tail(5), with_tail(77), rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("final", [False, True])
def test_a_block_runner_sees_what_the_whole_model_does(tmp_path, architecture, final):
    whole = model(architecture)
    stack = blocks.capture(whole, [HELD_OUT])
    block, seen = stack.blocks[0], {}
    watched = dict(block.module.named_modules())
    with blocks.forward_hooks(watched, lambda name, *pair: seen.update({name: pair})):
        forward.hidden_states(whole, HELD_OUT)

    runner = BlockRunner(block, stack.inputs, spilling.Spill(tmp_path, CPU))
    groups = runner.groups()
    # Gemma-2 normalises each branch's output before it is added.
    assert [group.adds_to_stream for group in groups] == [False, architecture != "gemma2"] * 2
    for group in groups:
        given = runner.input_of(group, 0, final=final)
        assert all(torch.equal(given, seen[layer][0].flatten(0, 1)) for layer in group.layers)
        if group is groups[-1] and group.adds_to_stream:
            total = runner.stream_before(group, 0) + seen[group.layers[0]][1].flatten(0, 1)
            torch.testing.assert_close(total, seen[""][1].flatten(0, 1))
    assert torch.equal(runner.output(0), seen[""][1])


def test_blocks_that_are_not_a_plain_chain_are_refused():
    odd = model()
    forward = odd.model.forward

    def twice(**inputs):
        return forward(inputs_embeds=forward(**inputs).last_hidden_state, use_cache=False)

    odd.model.forward = twice
    with pytest.raises(UserError, match=r"one at a time.*compress\.init to awq"):
        blocks.capture(odd, [HELD_OUT])


def test_activations_on_disk_give_the_same_codes_as_in_memory(monkeypatch):
    expected = compress(model()).parts()
    monkeypatch.setattr(spilling, "HOST_SHARE", 0)
    torch.testing.assert_close(compress(model()).parts(), expected, rtol=0, atol=0)


def test_sensitivities_in_bf16_are_those_in_fp32(monkeypatch, tmp_path):
    def measured(fast):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": fast})
        whole, folder = model(), tmp_path / str(fast)
        with torch.no_grad():
            stack = blocks.capture(whole, [HELD_OUT])
            fisher.measure(stack, heads.verified(whole, HELD_OUT), spilling.Spill(folder, CPU))
        return fisher.read(
            folder, stack.blocks[0], blocks.linear_layers(whole.model.layers[0]), CPU
        )

    rough, exact = measured(True), measured(False)
    assert len(exact) == 7
    for layer, expected in exact.items():
        for part in ("tokens", "outputs"):
            narrow, wanted = (
                getattr(by_layer, part).float() for by_layer in (rough[layer], expected)
            )
            assert 0 < (narrow - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_gpu_does_as_well_as_the_cpu(mode):
    on_gpu = compress(model(), device=torch.device("cuda"), mode=mode)
    assert error(model, on_gpu) == pytest.approx(
        error(model, compress(model(), mode=mode)), rel=0.1
    )


def test_a_block_that_scales_its_branches_still_mends_the_stream(tmp_path):
    scaled = tiny.model("granite", residual_multiplier=0.25)
    batch = batches.collate(tiny.random_examples([16] * 2), range(2), torch.device("cpu"))
    stack = blocks.capture(scaled, [batch])
    runner = BlockRunner(stack.blocks[0], stack.inputs, spilling.Spill(tmp_path, CPU))
    last = runner.groups()[-1]
    assert last.adds_to_stream and last.gain == pytest.approx(0.25)
    added = runner.module.get_submodule(last.layers[0]).wrapped(
        runner.input_of(last, 0, final=True)
    )
    whole = runner.stream_before(last, 0) + last.gain * added
    assert torch.allclose(whole, runner.output(0).flatten(0, 1), atol=1e-5)


@pytest.mark.parametrize("scheme", [Scheme(8, 64, True), Scheme(4, 32, False)])
@torch.no_grad()
def test_feedback_lowers_the_error_of_the_heads_logits(tmp_path, monkeypatch, scheme):
    whole, batch = model(), batches.collate(DATA, range(40), CPU)
    whole.model.norm.weight.copy_(torch.logspace(-1, 1, 64))  # Some inputs then matter little.
    whole.model.layers[1].mlp.down_proj.weight += 0.3 * torch.randn(64, 2) @ torch.randn(2, 128)
    fisher.measure(
        blocks.capture(whole, [batch]), heads.verified(whole, batch), spilling.Spill(tmp_path, CPU)
    )
    weight, hidden = whole.lm_head.weight, forward.hidden_states(whole, HELD_OUT)
    monkeypatch.setitem(sequential._ELEMENTS_AT_ONCE, "cpu", 100 * 64)
    fed, plain = (
        sequential.round_head(weight, scheme, tmp_path, CPU),
        round_to_nearest(weight, scheme),
    )
    errors = [(hidden @ (packed.dequantize() - weight).T).norm() for packed in (fed, plain)]
    assert errors[0] < 0.8 * errors[1]


@torch.no_grad()
def test_the_drift_of_a_massive_first_token_does_not_spoil_the_others(tmp_path):
    stack = blocks.capture(model(), [batches.collate(DATA, range(40), CPU)])
    block, (exact,), spill = stack.blocks[0], stack.inputs, spilling.Spill(tmp_path, CPU)
    exact[:, 0, 5] = 1000 * exact.std()
    noise = torch.randn(exact.shape, generator=torch.Generator().manual_seed(0))
    given = exact + 0.03 * exact[:, 1:].std() * noise

    def error_of_the_others(first_tokens_factor):
        drifted = given.clone()
        drifted[:, 0] *= first_tokens_factor  # The norms hide that from every layer.
        original, student = (BlockRunner(block, [hidden], spill) for hidden in (exact, drifted))
        group, tokens = original.groups()[1], exact.shape[:2].numel()
        weight = student.module.get_parameter(f"{group.layers[0]}.weight")
        fitted = sequential._refit(group, original, student, weight, torch.ones(tokens), tokens)[1]
        student.set_weight(group.layers[0], fitted)
        return (student.outputs()[0] - original.outputs()[0])[:, 1:].norm()

    assert error_of_the_others(0.97) < 1.02 * error_of_the_others(1)
