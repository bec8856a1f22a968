"""A teacher that is not the model itself, the temperature, and cross-entropy in the mix."""

import json
from pathlib import Path

import pytest
import tiny
import torch.nn.functional as F
from runs import STAGES

from stages.core.data import batches, examples
from stages.core.model import devices, forward, heads, loading
from stages.core.train import chunked_loss, objectives
from stages.core.train.teacher_cache import HiddenStates

pytestmark = pytest.mark.usefixtures("few_kinds")
WIDER = {"hidden_size": 96, "vocab_size": tiny.VOCABULARY + 64}


@pytest.mark.parametrize("teacher_rows", [-4, 0, 64])
@pytest.mark.parametrize(("temperature", "ce_weight"), [(1, 0), (2.5, 0), (0.5, 0.3), (1, 1)])
def test_the_loss_equals_its_plain_form(monkeypatch, teacher_rows, temperature, ce_weight):
    monkeypatch.setitem(chunked_loss.CHUNK_ELEMENTS, "cpu", 7 * tiny.VOCABULARY)
    data = tiny.random_examples([20] * 3)
    batch = batches.collate(data, range(3), devices.CPU.device)
    teacher = tiny.model(hidden_size=96, vocab_size=tiny.VOCABULARY + teacher_rows)
    states = HiddenStates(forward.hidden_states(teacher, batch).numpy(), data.scored_offsets())
    objective = objectives.Distillation(
        None, heads.verified(teacher, batch), states, temperature, ce_weight
    )
    ours, plain = (tiny.model().requires_grad_(True) for _ in range(2))
    actual, count = objective(ours, batch)
    actual.backward()

    logits, shared = plain(batch.tokens).logits, tiny.VOCABULARY + min(0, teacher_rows)
    p = (teacher(batch.tokens).logits[..., :shared] / temperature).softmax(-1)
    kl = F.kl_div((logits / temperature).log_softmax(-1)[..., :shared], p, reduction="sum")
    ce = F.cross_entropy(logits[:, :-1].transpose(1, 2), batch.tokens[:, 1:], reduction="sum")
    expected = (1 - ce_weight) * temperature**2 * kl + ce_weight * ce
    expected.backward()
    assert count == 60 and actual.item() == pytest.approx(expected.item(), rel=1e-4)
    for weight, other in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (weight.grad - other.grad).norm() <= 1e-4 * other.grad.norm()


def test_a_wider_teacher_with_a_padded_head_teaches(project, tmp_path, checkpoint, monkeypatch):
    teacher = tiny.save(tmp_path / "teacher", **WIDER)
    project.set({"teacher.model": str(teacher), "data.samples": 64})
    project.run(*STAGES[: STAGES.index("teacher") + 1])
    load, loaded = loading.load_as_saved, set()
    monkeypatch.setattr(
        loading, "load_as_saved", lambda f, *a, **k: loaded.add(f) or load(f, *a, **k)
    )
    project.run(*STAGES[STAGES.index("teacher") + 1 :])
    assert loaded == {checkpoint}

    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics["kl_against"] == "teacher" and metrics["kl"] < metrics["original"]["kl"]
    assert metrics["float"]["kl"] < metrics["original"]["kl"] and metrics["kl_to_original"] > 0
    test = examples.read(Path("out/tokens"), "test")
    tokens = batches.collate(test, range(len(test)), devices.CPU.device).tokens
    p = tiny.model(**WIDER)(tokens).logits[..., : tiny.VOCABULARY].softmax(-1)
    kl = F.kl_div(tiny.model()(tokens).logits.log_softmax(-1), p, reduction="sum") / tokens.numel()
    assert metrics["original"]["kl"] == pytest.approx(kl.item(), rel=1e-3)


def test_another_vocabulary_of_the_same_size_is_refused(project, tmp_path):
    file = tiny.save(tmp_path / "teacher") / "tokenizer.json"
    content = json.loads(file.read_text())
    numbers = content["model"]["vocab"]
    numbers["a"], numbers["b"] = numbers["b"], numbers["a"]
    file.write_text(json.dumps(content))
    project.set({"teacher.model": str(file.parent)})
    with pytest.raises(SystemExit, match=r"2 of 376 tokens differ.*'b' in the teacher and 'a' in"):
        project.run("resolve", "preflight")


def test_a_teacher_with_a_shorter_context_is_refused(project, tmp_path):
    project.set({"teacher.model": str(tiny.save(tmp_path / "short", max_position_embeddings=32))})
    with pytest.raises(SystemExit, match=r"beyond the teacher.model's context. Lower it to 32"):
        project.run("resolve", "preflight")
