"""GPTQ on whole models, and what NNCF makes of its result."""

import pytest
import tiny
import torch
from nncf.torch.function_hook.hook_storage import decode_hook_name
from nncf.torch.function_hook.wrapper import get_hook_storage

from stages.core.base.errors import UserError
from stages.core.data import batches, examples
from stages.core.export import openvino_ir
from stages.core.model import blocks, forward, loading
from stages.core.quant import artifact, compression
from stages.core.quant.gptq import fisher, sequential
from stages.core.quant.gptq.block_runner import BlockRunner
from stages.core.quant.settings import Compress
from stages.core.train import student

CPU = torch.device("cpu")
DATA = tiny.random_examples([48] * 40 + [20, 33], unscored=2)
HELD_OUT = batches.collate(tiny.random_examples([48] * 8, seed=1), range(8), CPU)
MODES = ["int4_asym", "int4_sym"]


def model(architecture="llama"):
    return loading.with_linear_layers(tiny.model(architecture))


def compress(float_model, data=DATA, device=CPU, scratch=None, **settings):
    settings = Compress(**{"init": "gptq", "group_size": 32} | settings)
    return compression.compress(float_model, data, settings, 0, device, scratch)[0]


@torch.no_grad()
def error(make, result):
    logits = student.Student(make(), result).model(HELD_OUT.tokens).logits
    return forward.relative_error(logits, make()(HELD_OUT.tokens).logits)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_it_beats_plain_rounding_on_other_tokens(architecture):
    def make():
        return model(architecture)

    assert error(make, compress(make())) < 0.85 * error(make, compress(make(), init="rtn"))


@pytest.mark.parametrize("group_size", [32, -1])
@pytest.mark.parametrize("mode", MODES)
def test_the_stripped_model_has_gptqs_own_codes(monkeypatch, tmp_path, mode, group_size):
    own, quantize = {}, sequential.quantize
    monkeypatch.setattr(sequential, "quantize", lambda *given: own.update(quantize(*given)) or own)
    artifact.write(tmp_path, compress(model(), mode=mode, group_size=group_size))
    untuned = student.Student(model(), artifact.read(tmp_path)).model
    packed = openvino_ir.packed(model(), artifact.read(tmp_path))

    hooks = get_hook_storage(packed).named_hooks()
    decoders = {decode_hook_name(name)[1]: decoder for name, decoder in hooks}
    assert len(own) == 14
    for name, rounded in own.items():
        assert torch.equal(
            decoders[name]._scale.abs().flatten(), rounded.grid.step.flatten().half()
        )
        decoded = decoders[name].float()(packed.get_parameter(name))
        assert torch.equal(decoded, rounded.weight()), name
        torch.testing.assert_close(untuned.get_parameter(name), decoded, rtol=1e-6, atol=0)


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
    assert not result.weights["model.layers.1.self_attn.v_proj.weight"].any()


def test_tokens_that_no_scored_position_sees_do_not_count():
    def with_tail(token):
        rows = [examples.Example(DATA[i].tokens.copy(), DATA[i].scored.copy()) for i in range(8)]
        for row in rows:
            row.tokens[30:], row.scored[30:] = token, False
        return compress(model(), examples.join(rows)).weights

    torch.testing.assert_close(with_tail(5), with_tail(77), rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("final", [False, True])
def test_a_twin_sees_what_the_whole_model_does(architecture, final):
    whole = model(architecture)
    stack = blocks.capture(whole, [HELD_OUT])
    block, seen = stack.blocks[0], {}
    watched = dict(block.module.named_modules())
    with blocks.forward_hooks(watched, lambda name, *pair: seen.update({name: pair})):
        forward.hidden_states(whole, HELD_OUT)

    twin = BlockRunner(block, stack.inputs)
    groups = twin.groups()
    # Gemma-2 normalises each branch's output before it is added.
    assert [group.adds_to_stream for group in groups] == [False, architecture != "gemma2"] * 2
    for group in groups:
        found = twin.input_of(group, 0, final=final)
        assert all(torch.equal(found, seen[layer][0].flatten(0, 1)) for layer in group.layers)
        if group is groups[-1] and group.adds_to_stream:
            total = twin.stream_before(group, 0) + seen[group.layers[0]][1].flatten(0, 1)
            torch.testing.assert_close(total, seen[""][1].flatten(0, 1))
    assert torch.equal(twin.output(0), seen[""][1])


def test_blocks_that_are_not_a_plain_chain_are_refused():
    odd = model()
    forward = odd.model.forward

    def twice(**inputs):
        return forward(inputs_embeds=forward(**inputs).last_hidden_state, use_cache=False)

    odd.model.forward = twice
    with pytest.raises(UserError, match=r"one at a time.*compress\.init to awq"):
        blocks.capture(odd, [HELD_OUT])


def test_a_full_disk_is_named_and_no_working_file_stays(monkeypatch, tmp_path):
    def full(_, file):
        file.touch()
        raise OSError(28, "No space left on device")

    compress(model(), scratch=tmp_path)
    monkeypatch.setattr(fisher, "save_file", full)
    with pytest.raises(UserError, match=r"No space left.*Free some disk"):
        compress(model(), scratch=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_gpu_does_as_well_as_the_cpu(mode):
    on_gpu = compress(model(), device=torch.device("cuda"), mode=mode)
    assert error(model, on_gpu) == pytest.approx(
        error(model, compress(model(), mode=mode)), rel=0.1
    )
