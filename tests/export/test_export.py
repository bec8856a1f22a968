"""The export's own checks, and the measures taken of it."""

import math

import pytest
import tiny
import torch

from stages.core.base import artifacts
from stages.core.base.errors import UserError
from stages.core.data import batches, prompt_files, tokenization
from stages.core.export import openvino_ir, openvino_runtime, verification
from stages.core.export.settings import Evaluate
from stages.core.model import forward, generation, loading
from stages.core.quant import compression
from stages.core.quant.artifact import Compressed
from stages.core.quant.settings import Compress
from stages.core.scoring import fidelity, intervals
from stages.core.train import student

DATA = tiny.random_examples([40, 25])
PROMPTS = prompt_files.read(tiny.ROOT / "data/eval_prompts.txt", 7)


def compressed():
    return compression.compress(tiny.model(), DATA, Compress(init="rtn", group_size=32), seed=0)[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("export")
    verification.export(folder, checkpoint, compressed(), DATA)
    return folder


def test_weights_and_zero_points_are_real_four_bit_constants(exported):
    weights = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64)
    assert openvino_ir.four_bit_elements(exported) == weights + weights // 32


def test_an_export_that_loses_the_adapters_fails(tmp_path, checkpoint, monkeypatch):
    tuned, pack = compressed(), openvino_ir.packed
    tuned.quantizers["model.layers.1.mlp.down_proj.weight"].lora_B.data.normal_(std=0.01)
    monkeypatch.setattr(openvino_ir, "packed", lambda model, _: pack(model, compressed()))
    with pytest.raises(UserError, match="logits disagree"):
        verification.export(tmp_path, checkpoint, tuned, DATA)
    assert not (tmp_path / "manifest.json").exists()


def test_an_export_in_float_fails(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setattr(openvino_ir, "packed", lambda model, how: student.Student(model, how).model)
    with pytest.raises(UserError, match="only 0 of 73,728 weights in 4 bits"):
        verification.export(tmp_path, checkpoint, compressed(), DATA)


def test_a_float_export_is_not_faulted_for_storing_fp16(tmp_path, checkpoint):
    """A large part that all tokens share shifts the logits, and leaves fp16 few digits."""
    name = "model.embed_tokens.weight"
    weights = {name: tiny.model().get_parameter(name).data + 20}
    verification.export(tmp_path, checkpoint, Compressed({}, {}, weights, {}), DATA)
    assert artifacts.read_manifest(tmp_path) == {"four_bit_weights": 0}


def test_openvinos_settings_reach_the_runtime(exported):
    settings = Evaluate(kv_cache_precision="u8", dynamic_quantization_group_size=32)
    for asked, expected in [(settings, ("u8", 32)), (openvino_runtime.EXACT, ("f32", 0))]:
        running = openvino_runtime.load(exported, asked).request.get_compiled_model()
        assert expected == (
            running.get_property("KV_CACHE_PRECISION").get_type_name(),
            running.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE"),
        )


@pytest.mark.parametrize("precision", ["u8", "u4"])
def test_logits_pass_through_a_quantized_cache_as_they_do_in_generation(exported, precision):
    model = openvino_runtime.load(exported, Evaluate(kv_cache_precision=precision))
    tokens, past, expected = torch.arange(5, 45)[None], None, []
    for end in range(1, 41):
        output = model(tokens[:, end - 1 : end], torch.ones_like(tokens[:, :end]), past)
        past = output.past_key_values
        expected.append(output.logits[0, 0].clone())
    found, exact = (
        openvino_runtime.logits(model, tokens),
        openvino_runtime.logits(openvino_runtime.load(exported, openvino_runtime.EXACT), tokens),
    )
    assert forward.relative_error(found, torch.stack(expected)) < 1e-4
    assert forward.relative_error(found, exact) > 1e-3


@pytest.mark.parametrize("engine", ["torch", "openvino"])
def test_batched_answers_equal_those_generated_one_at_a_time(checkpoint, exported, engine):
    model = (
        loading.load(checkpoint)
        if engine == "torch"
        else openvino_runtime.load(exported, openvino_runtime.EXACT)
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

    assert generation.answer(model, tokenizer, PROMPTS, 12, 4) == list(map(alone, PROMPTS))


def test_an_answer_beyond_the_context_is_refused():
    with pytest.raises(UserError, match="context of 256"):
        generation.answer(tiny.model(), tiny.tokenizer(), PROMPTS, 250, 4)


@pytest.mark.parametrize("unscored", [0, 6])
def test_kl_top1_and_perplexity_equal_their_definitions(monkeypatch, unscored):
    monkeypatch.setattr(fidelity, "_CHUNK", 7)
    data = tiny.random_examples([22] * 3, unscored=unscored)
    original, model = tiny.model(), student.Student(tiny.model(), compressed()).model
    found = fidelity.compare(lambda t: model(t).logits[0], lambda t: original(t).logits[0], data)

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
    assert found.original_perplexity == pytest.approx(math.exp(theirs.loss), rel=1e-4)


def test_the_interval_is_students():
    assert intervals.half_width([0.1, 0.2, 0.3, 0.4, 0.5]) == pytest.approx(0.1963, abs=1e-4)
    assert intervals.half_width([0.5]) == 2
