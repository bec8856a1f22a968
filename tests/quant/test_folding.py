"""Column scales: where they fold, and that folding changes no output."""

import families
import pytest
import tiny
import torch

from benchmarks import in_memory
from stages.core.data import batches
from stages.core.model import forward, loading, streaming
from stages.core.quant import artifact, compression, schemes
from stages.core.quant.gptq import folding
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

CPU = torch.device("cpu")
DATA = tiny.random_examples([48] * 24)
BATCH = batches.collate(tiny.random_examples([32] * 4, seed=1), range(4), CPU)
LLAMA = ["input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"]
SOURCES = {
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "phi3": ["input_layernorm", "qkv_proj", "post_attention_layernorm", "gate_up_proj"],
    "gemma2": ["input_layernorm", "v_proj", "pre_feedforward_layernorm", "up_proj"],
    "gpt2": ["ln_1", "c_attn", "ln_2"],  # Its MLP has no linear half.
    "olmo2": ["v_proj", "up_proj"],  # Its norms come after the branches.
    "cohere": ["input_layernorm", "v_proj", "up_proj"],  # One norm feeds both branches.
}


def model(architecture):
    made = families.varied(tiny.model(architecture))
    return loading.with_linear_layers(made)


def sources(made):
    by_block = folding.find(made, BATCH, CPU)
    return [[fold.source.split(".")[-1] for fold in folds.values()] for folds in by_block.values()]


@pytest.mark.parametrize("architecture", SOURCES)
def test_folds_are_found_wherever_they_hold_and_nowhere_else(architecture):
    assert sources(model(architecture)) == [SOURCES[architecture]] * 2


def test_a_norm_that_also_feeds_a_router_is_left_alone(tmp_path):
    made = streaming.stream(loading.load_mapped(families.save(tmp_path, "qwen3_moe")))
    assert sources(made) == [["input_layernorm", "v_proj"]] * 2


def test_nothing_is_folded_if_a_later_block_would_notice():
    made, seen = model("llama"), {}
    first, second = made.model.layers
    first.self_attn.v_proj.register_forward_hook(lambda _, __, out: seen.update(values=out))
    second.self_attn.v_proj.register_forward_hook(lambda *_: seen["values"])
    assert folding.find(made, BATCH, CPU) == {}


@pytest.mark.parametrize("architecture", SOURCES)
def test_in_8_bits_the_folded_model_is_the_original(architecture):
    """Any fault of the folding would stand out against so fine a rounding."""
    settings = Compress(mode="int8", calibration_samples=24)
    result = in_memory.compress(model(architecture), DATA, settings)
    logits = streaming.stream(model(architecture), result.replacements())(BATCH.tokens).logits
    original = model(architecture)
    assert forward.relative_error(logits, original(BATCH.tokens).logits) < 0.03
    moved = [
        (vector / original.get_parameter(n) - 1).abs().max() for n, vector in result.weights.items()
    ]
    assert architecture in ("olmo2", "cohere") or max(moved) > 0.05


def test_scales_lower_the_error_where_inputs_differ_in_size(monkeypatch):
    """On this many tokens the ratio is 0.84 to 0.89 by seed. On few, a single one can decide it."""
    tokens = batches.collate(tiny.random_examples([32] * 64, seed=1), range(64), CPU).tokens

    def uneven():
        made = model("llama")
        for block in made.model.layers:
            block.post_attention_layernorm.weight[::8] *= 8
            block.input_layernorm.weight[::8] *= 8
        return made

    def error():
        result = in_memory.compress(uneven(), DATA, Compress())
        rounded = streaming.stream(uneven(), result.replacements())
        return forward.relative_error(rounded(tokens).logits, uneven()(tokens).logits)

    scaled = error()
    monkeypatch.setattr(folding, "find", lambda *_: {})
    assert scaled < 0.95 * error()


def test_scales_serve_all_4_bit_layers_of_an_input_whatever_their_groups(tmp_path):
    settings = Compress(init="gptq", group_size=32)
    uniform = schemes.assign(model("llama"), settings)
    mixed = uniform | {"model.layers.0.self_attn.q_proj.weight": Scheme(4, 64, False)}
    norms = []
    in_memory.measure(tmp_path, model("llama"), DATA, CPU)
    for name, planned in (("uniform", uniform), ("mixed", mixed)):
        (work := tmp_path / name).mkdir()
        method = compression.Method("gptq", DATA, tmp_path, settings)
        made = compression.quantize(model("llama"), {}, planned, method, CPU, work)
        norms.append(artifact.read(made).weights["model.layers.0.input_layernorm.weight"])
    assert uniform != mixed and torch.equal(*norms)
