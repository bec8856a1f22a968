"""References and scored answers are Transformers' own, whatever the generation config."""

import shutil
from pathlib import Path

import openvino_genai
import pytest
import tiny
import torch
import transformers

from stages.core.data import tokenization
from stages.core.data.readers import prompt_files
from stages.core.formats.openvino import ir, runtime
from stages.core.model import generation, generation_config, loading, padded_batches
from stages.core.pipeline import artifacts

PROMPTS = [*prompt_files.read(tiny.ROOT / "data/eval_prompts.txt", 3), "Hi", "Why so? " * 12]


def alone(model, tokenizer, **settings):
    """Transformers' own greedy answers."""
    for prompt in PROMPTS:
        tokens = torch.tensor([tokenization.encode_prompt(tokenizer, prompt)])
        options = {
            "do_sample": False,
            "max_new_tokens": 12,
            "tokenizer": tokenizer,
            "pad_token_id": 1,
        }
        output = model.generate(
            tokens, attention_mask=torch.ones_like(tokens), **options | settings
        )
        yield tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def running(traced):
    return runtime.compiled(traced, runtime.EXACT)


MANY = list(range(1, 120))
CHANGE_ANSWERS = {
    "eos_token_id": MANY,
    "repetition_penalty": 2,
    "stop_strings": "e",
    "min_new_tokens": 8,
}
# Among them are those that Transformers would follow, and GenAI would not, or the other way round.
CHANGE_NONE = {
    **dict.fromkeys(vars(transformers.GenerationConfig()).keys() - generation_config._KEPT, 2),
    **{"suppress_tokens": MANY, "no_repeat_ngram_size": 1, "presence_penalty": 2.0},
    **{"do_sample": True, "top_p": 0.5, "min_p": 0.5, "max_length": 3, "max_new_tokens": 3},
    **{"bos_token_id": 0, "temperature": 0, "top_k": -1, "pad_token_id": -1},
}


@pytest.mark.parametrize("name", CHANGE_ANSWERS)
def test_references_and_scored_answers_are_transformers_own(tmp_path, checkpoint, running, name):
    settings = {name: CHANGE_ANSWERS[name]} | ({"eos_token_id": MANY} if "min_" in name else {})
    model, tokenizer = (
        loading.load(tiny.with_generation_config(checkpoint, tmp_path / "m", **settings)),
        tiny.tokenizer(),
    )
    own = transformers.GenerationConfig(
        **settings | {"repetition_penalty": 2.0} if name == "repetition_penalty" else settings
    )
    plain = tiny.model()
    plain.generation_config.update(**{key: getattr(own, key) for key in settings})
    expected = list(alone(plain, tokenizer))
    assert expected != list(alone(tiny.model(), tokenizer))
    assert generation.answer(model, tokenizer, PROMPTS, 12, 8) == expected

    running.generation_config = model.generation_config
    found = generation.answer(running, tokenizer, PROMPTS, 12, 8)
    assert found == list(alone(fp16_rounded(plain), tokenizer))


def fp16_rounded(model):
    for weight in model.parameters():
        weight.data = ir.as_stored(weight.data).float()
    return model


def test_no_other_setting_changes_an_answer_or_stops_genai(tmp_path, checkpoint, traced):
    tokenizer, export = tiny.tokenizer(), shutil.copytree(traced, tmp_path / "export")
    expected = list(alone(tiny.model(), tokenizer))
    cases = [{name: CHANGE_NONE[name]} for name in sorted(generation_config._KEPT & {*CHANGE_NONE})]
    for number, settings in enumerate([*cases, CHANGE_NONE]):
        folder = tiny.with_generation_config(checkpoint, tmp_path / str(number), **settings)
        assert generation.answer(loading.load(folder), tokenizer, PROMPTS, 12, 8) == expected, (
            settings
        )
        artifacts.write_json(export / generation_config.FILE, generation_config.read(folder))
        served = openvino_genai.GenerationConfig(export / generation_config.FILE)
        served.validate()
        assert (served.num_beams, served.presence_penalty) == (1, 0)


@pytest.mark.parametrize("content", ["{", '{"max_new_tokens": 0}', '{"temperature": "warm"}'])
def test_a_faulty_generation_config_is_refused_at_the_start(project, checkpoint, content):
    (tiny.with_generation_config(checkpoint, Path("m")) / generation_config.FILE).write_text(
        content
    )
    project.set({"model": "m"})
    with pytest.raises(SystemExit, match=r"^error: the generation settings.*Mend its generation_c"):
        project.run("resolve", "preflight")


def longrope():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    }
    return tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=64)


def counts_padding_as_positions():
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}
    return tiny.model("bart", **sizes, init_std=0.3, forced_eos_token_id=None)


@pytest.mark.parametrize("make", [longrope, counts_padding_as_positions])
def test_an_answer_does_not_depend_on_its_batch(make):
    model, tokenizer = make(), tiny.tokenizer()
    assert generation.answer(model, tokenizer, PROMPTS, 12, 8) == list(alone(model, tokenizer))


def test_a_model_that_ignores_padding_still_gets_whole_batches():
    assert list(padded_batches.batches(tiny.model(), [[5], [6] * 40, [7] * 9], 8, 50)) == [
        [0, 2, 1]
    ]
