"""The queue gives each row what Transformers gives it alone, at the cost of the live rows."""

import families
import pytest
import tiny
import torch
from emulated_gpu import GPU, emulated

from stages.core.model import (
    forward,
    generation,
    loading,
    original_model,
    rows,
    slots,
    streaming,
)
from stages.core.model.devices import CPU, Placement
from stages.core.model.rows import Row

TOKENIZER = tiny.tokenizer()
EXACT = Placement(GPU, torch.float32)
SHAPES = [(1, 9), (20, 3), (7, 12), (3, 1), (14, 6)]  # a prompt's tokens, and the new ones
ROWS = [Row(list(range(40 + length, 40 + 2 * length)), limit) for length, limit in SHAPES]
WITH_STATES = {"lfm2", "qwen3_5_text", "granite_hybrid", "qwen3_5"}


def alone(model, row):
    options = {"max_new_tokens": row.limit, "do_sample": False, "use_cache": False}
    output = model.generate(torch.tensor([row.prompt]), **options, eos_token_id=1, pad_token_id=1)
    return output[0, len(row.prompt) :].tolist()


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, *families.ALL])
def test_greedy_rows_are_those_of_a_pass_without_a_cache(tmp_path, name):
    if name in families.ALL:
        window = {"sliding_window": 8} if name in ("gpt_oss", "gemma3", "gemma4") else {}
        folder = families.save(tmp_path, name, **window)
    else:
        folder = tiny.save(tmp_path, name)
    model = original_model.load(folder, CPU, generation={"eos_token_id": 1})
    plain = loading.load(folder)
    assert generation.generate(model, TOKENIZER, ROWS, 3) == [alone(plain, row) for row in ROWS]
    assert (slots.token_bytes_if_suited(model) is None) == (name in WITH_STATES)


@pytest.mark.parametrize("family", ["granite_dense", "lfm2"])
def test_a_sampled_row_depends_on_nothing_but_itself(family):
    model = families.model(family)
    chats = generation.sampled_rows([[5, 6], [5, 6], [7] * 9], 14, 1.0, seed=3)
    mixed = [*chats, *generation.prose_rows(TOKENIZER, 2, 10, 0.7, seed=4), ROWS[2]]
    together = generation.generate(model, TOKENIZER, mixed)
    assert together == [generation.generate(model, TOKENIZER, [row])[0] for row in mixed]
    assert together == generation.generate(model, TOKENIZER, mixed, 2)
    assert together[0] != together[1]


def test_tokens_are_drawn_by_their_probability_and_prose_has_no_special_one():
    asked = [Row([5], 1, 2.0, seed, is_prose=True) for seed in range(2000)]
    job = rows.Job(asked, [], [0], print, [[] for _ in asked], set())
    logits = 2 * torch.tensor([5.0, 0.1, 0.6, 0.3]).log().repeat(2000, 1)
    chosen = rows.Chooser(job, list(range(2000)), 1, CPU.device)(logits, 0)
    shares = chosen.flatten().bincount() / 2000
    assert shares[0] == 0 and shares[1:].tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.03)


def test_a_step_has_only_the_live_rows_and_a_free_slot_is_filled():
    model, steps = tiny.model(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(len(logits)))
    generation.generate(model, TOKENIZER, [Row([5], limit) for limit in (8, 2, 2, 2)], 2)
    assert steps[-8:] == [2] * 6 + [1] * 2 and len(steps) == 8 + 2  # Two passes try the slots.


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 2.0, "min_new_tokens": 4}])
def test_a_gpu_gives_the_same_with_few_waits(monkeypatch, settings):
    model = tiny.model()
    model.generation_config.update(eos_token_id=list(range(1, 30)), **settings)
    asked = [*ROWS, *generation.prose_rows(TOKENIZER, 2, 64, 1.0, seed=0)]
    expected = generation.generate(model, TOKENIZER, asked, 1)
    with emulated(monkeypatch) as gpu:
        streaming.place(model, {}, EXACT)
        gpu.costs.clear()
        written = generation.generate(model, TOKENIZER, asked, 4)
    assert written == expected and gpu.costs["waits"] < sum(map(len, written)) / 4


@pytest.mark.parametrize("family", ["granite_dense", "lfm2"])
def test_a_batch_that_runs_out_of_memory_is_halved(monkeypatch, capsys, family):
    model = families.model(family)
    asked = generation.sampled_rows([[5 + number] * 20 for number in range(16)], 23, 1.0, seed=0)
    expected = generation.generate(model, TOKENIZER, asked)
    with emulated(monkeypatch, cap=sum(w.nbytes for w in model.parameters()) + 700_000):
        streaming.place(model, {}, EXACT, 0)
        assert generation.generate(model, TOKENIZER, asked, "auto") == expected
        assert "out of memory" not in capsys.readouterr().out
        assert generation.generate(model, TOKENIZER, asked, 16) == expected
        assert "going on with batches of 8 rows" in capsys.readouterr().out


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="needs AVX-512")
def test_a_cpu_with_the_instructions_samples_in_bf16(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    fast, exact = (
        original_model.load(checkpoint, CPU, generation={}, sampled=sampled)
        for sampled in (True, False)
    )
    tokens = torch.tensor([ROWS[1].prompt])
    assert (fast.dtype, exact.dtype) == (torch.bfloat16, torch.float32)
    assert forward.relative_error(fast(tokens).logits, exact(tokens).logits) < 5e-2
    assert slots.token_bytes_if_suited(fast) == slots.token_bytes_if_suited(exact) / 2
