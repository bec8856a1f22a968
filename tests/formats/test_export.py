"""The export's own checks, and the measures taken of it."""

import math

import pytest
import tiny
import torch
from codes import export_in, write

from benchmarks import whole_logits
from stages.core.data import batches, tokenization
from stages.core.data.readers import prompt_files
from stages.core.errors import UserError
from stages.core.evaluation import fidelity, intervals
from stages.core.formats.openvino import ir, runtime, tracing
from stages.core.formats.settings import Evaluate
from stages.core.model import forward, generation, loading, streaming
from stages.core.pipeline import digests
from stages.core.quant import grid, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress

PROMPTS = prompt_files.read(tiny.ROOT / "data/eval_prompts.txt", 7)


def compressed(mode="int4_asym"):
    model = tiny.model()
    chosen = schemes.assign(model, Compress(mode=mode, group_size=32))
    return QuantizedModel(
        {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in chosen.items()}
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory, traced, checkpoint):
    export = export_in(tmp_path_factory.mktemp("export"), "openvino", checkpoint, traced)
    write(export, compressed())
    return export.folder


@pytest.fixture
def export(tmp_path, traced, checkpoint):
    return export_in(tmp_path, "openvino", checkpoint, traced)


def test_weights_and_zero_points_are_real_four_bit_constants(exported):
    weights = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64)
    assert ir.four_bit_elements(exported) == weights + weights // 32


def test_an_export_with_other_codes_fails(export, monkeypatch):
    tuned, write_graph = compressed(), ir.write
    tuned.tensors["model.layers.1.mlp.down_proj.weight"].packed[:, ::4] ^= 1
    monkeypatch.setattr(ir, "write", lambda *given: write_graph(*given[:2], compressed()))
    with pytest.raises(UserError, match="logits disagree"):
        write(export, tuned)
    assert not (export.folder / "manifest.json").exists()


def test_an_export_in_float_fails(export, monkeypatch):
    monkeypatch.setattr(ir, "replace", lambda *_: None)
    with pytest.raises(UserError, match="only 0 of 73,728 weights in 4 bits"):
        write(export, compressed())


def test_a_weight_that_the_graph_lacks_is_named(tmp_path, traced):
    with pytest.raises(UserError, match=r"no constant for model\.gate"):
        ir.write(tmp_path, traced, QuantizedModel(weights={"model.gate": torch.ones(3)}))


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_the_runtime_keeps_the_weights_in_4_bits_and_nothing_is_traced(
    export, traced, monkeypatch, mode
):
    before = digests.of(traced)
    monkeypatch.delattr(torch.jit, "trace")
    write(export, compressed(mode))
    running = runtime.compiled(export.folder, runtime.EXACT).request.get_compiled_model()
    kinds = [
        node.input(1).get_element_type().get_type_name()
        for node in running.get_runtime_model().get_ops()
        if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"
    ]
    assert sorted(kinds) == sorted(["u4" if mode == "int4_asym" else "i4"] * 14 + ["i8"])
    assert digests.of(traced) == before


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2", "falcon"])
def test_every_vector_can_be_replaced_though_all_were_equal_when_traced(tmp_path, architecture):
    model = tiny.model(architecture).bfloat16()
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    tracing.write(tmp_path / "traced", tmp_path / "model")
    model, tokens = loading.load(tmp_path / "model"), torch.arange(5, 45)[None]
    found = runtime.exact_logits(tmp_path / "traced", tokens)
    assert forward.relative_error(found, model(tokens).logits[0]) < 1e-4

    vectors = {
        n: w.add_(0.2 * torch.randn_like(w)) for n, w in model.named_parameters() if w.ndim == 1
    }
    ir.write(tmp_path / "tuned", tmp_path / "traced", QuantizedModel(weights=vectors))
    found = runtime.exact_logits(tmp_path / "tuned", tokens)
    assert forward.relative_error(found, model(tokens).logits[0]) < 1e-4


def test_logits_in_chunks_are_those_of_one_call(exported):
    model, tokens = (
        runtime.compiled(exported, runtime.EXACT),
        torch.arange(5, 45)[None],
    )
    chunks = [chunk[0] for chunk in runtime.Running(model).logit_chunks(tokens, 16)]
    assert list(map(len, chunks)) == [16, 16, 8]
    assert forward.relative_error(torch.cat(chunks), runtime.exact_logits(exported, tokens)) < 1e-5


def test_a_float_export_is_not_faulted_for_storing_fp16(export):
    """A large part that all tokens share shifts the logits, and leaves fp16 few digits."""
    name = "model.embed_tokens.weight"
    weights = {name: tiny.model().get_parameter(name).data + 20}
    assert write(export, QuantizedModel(weights=weights))["four_bit_weights"] == 0


def test_openvinos_settings_reach_the_runtime(exported):
    settings = Evaluate(kv_cache_precision="u8", dynamic_quantization_group_size=32)
    for asked, expected in [(settings, ("u8", 32)), (runtime.EXACT, ("f32", 0))]:
        running = runtime.compiled(exported, asked).request.get_compiled_model()
        assert expected == (
            running.get_property("KV_CACHE_PRECISION").get_type_name(),
            running.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE"),
        )


@pytest.mark.parametrize("precision", ["u8", "u4"])
def test_logits_pass_through_a_quantized_cache_as_they_do_in_generation(exported, precision):
    model = runtime.compiled(exported, Evaluate(kv_cache_precision=precision))
    tokens, past, expected = torch.arange(5, 45)[None], None, []
    for end in range(1, 41):
        output = model(tokens[:, end - 1 : end], torch.ones_like(tokens[:, :end]), past)
        past = output.past_key_values
        expected.append(output.logits[0, 0].clone())
    found, exact = (
        runtime.logits(model, tokens),
        runtime.logits(runtime.compiled(exported, runtime.EXACT), tokens),
    )
    assert forward.relative_error(found, torch.stack(expected)) < 1e-4
    assert forward.relative_error(found, exact) > 1e-3


@pytest.mark.parametrize("engine", ["torch", "openvino"])
def test_batched_answers_equal_those_generated_one_at_a_time(checkpoint, exported, engine):
    model = (
        loading.load(checkpoint) if engine == "torch" else runtime.compiled(exported, runtime.EXACT)
    )
    tokenizer = tokenization.load_tokenizer(checkpoint)
    # Many tokens end an answer, so rows finish at different times.
    model.generation_config.update(eos_token_id=list(range(1, 40)), repetition_penalty=1.3)

    def alone(prompt):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=12)
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    for size in (4, "auto"):
        assert generation.answer(model, tokenizer, PROMPTS, 12, size) == list(map(alone, PROMPTS))


def test_an_answer_beyond_the_context_is_refused():
    with pytest.raises(UserError, match="context of 256"):
        generation.answer(tiny.model(), tiny.tokenizer(), PROMPTS, 250, 4)


@pytest.mark.parametrize("unscored", [0, 9])
def test_kl_top1_and_perplexity_equal_their_definitions(monkeypatch, unscored):
    monkeypatch.setattr(fidelity, "_CHUNK", 7)
    data = tiny.random_examples([22] * 3, unscored=unscored)
    original, model = tiny.model(), streaming.stream(tiny.model(), compressed().replacements())
    found = whole_logits.compare(
        lambda t: model(t).logits[0], lambda t: original(t).logits[0], data
    )

    tokens = batches.collate(data, range(3), torch.device("cpu")).tokens
    labels = tokens.masked_fill(torch.arange(22) <= unscored, -100)
    with torch.no_grad():
        ours, theirs = model(tokens, labels=labels), original(tokens, labels=labels)
    q, p = (torch.distributions.Categorical(logits=o.logits[:, unscored:]) for o in (ours, theirs))
    assert found.kl == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-4
    )
    assert found.top1 == pytest.approx((p.mode == q.mode).float().mean().item())
    assert found.perplexity == pytest.approx(math.exp(ours.loss), rel=1e-4)


def test_the_interval_is_students():
    assert intervals.half_width([0.1, 0.2, 0.3, 0.4, 0.5]) == pytest.approx(0.1963, abs=1e-4)
    assert intervals.half_width([0.5]) == 2
