import errno
import weakref

import numpy as np
import pytest
import tiny
import torch

from stages.core.data import batches
from stages.core.errors import UserError
from stages.core.model import forward, heads
from stages.core.train import teacher_cache

CPU = torch.device("cpu")
DATA = tiny.random_examples([12, 30, 7, 19, 25], unscored=4)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", {}),
        ("gemma2", {}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
        ("phi", {}),  # Its head has a bias.
    ],
)
def test_the_stored_states_and_head_give_the_teachers_logits(tmp_path, architecture, overrides):
    teacher = tiny.model(architecture, **overrides)
    if teacher.lm_head.bias is not None:
        teacher.lm_head.bias.normal_()
    teacher_cache.write(tmp_path, teacher, {"train": DATA}, batch_size=2)
    stored, head = (
        teacher_cache.read(tmp_path, "train", DATA),
        teacher_cache.read_head(tmp_path, CPU),
    )

    assert isinstance(stored.hidden, np.memmap)
    alone = [teacher(batches.collate(DATA, [i], CPU).tokens).logits[0, 4:] for i in (4, 1)]
    actual = head(stored.of(batches.collate(DATA, [4, 1], CPU)))
    assert forward.relative_error(actual, torch.cat(alone)) < 1e-3


def test_an_unknown_transform_of_the_logits_is_caught():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.01)
    with pytest.raises(UserError, match="do not reproduce its logits"):
        heads.verified(model, batches.collate(DATA, [0], CPU))


def test_states_beyond_fp16_are_refused(tmp_path):
    model = tiny.model()
    model.model.norm.weight.fill_(1e6)
    with pytest.raises(UserError, match="not finite in fp16"):
        teacher_cache.write(tmp_path, model, {"train": DATA}, batch_size=2)


def test_states_of_other_tokens_are_refused(tmp_path):
    teacher_cache.write(tmp_path, tiny.model(), {"train": DATA}, batch_size=2)
    with pytest.raises(UserError, match="other tokens"):
        teacher_cache.read(tmp_path, "train", tiny.random_examples([5]))


def test_each_batch_is_on_disk_and_out_of_memory_before_the_next(tmp_path, monkeypatch):
    compute, states, written = forward.hidden_states, [], []

    def watched(model, batch):
        assert all(earlier() is None for earlier in states)
        written.append((tmp_path / "train.npy").stat().st_size)
        hidden = compute(model, batch)
        states.append(weakref.ref(hidden))
        return hidden

    monkeypatch.setattr(forward, "hidden_states", watched)
    teacher_cache.write(tmp_path, tiny.model(), {"train": tiny.random_examples([128] * 16)}, 4)
    assert np.diff(written[1:]).tolist() == [4 * 128 * 64 * 2] * 2


def test_without_locks_only_one_machine_may_write(tmp_path, monkeypatch):
    def lacking(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(teacher_cache.fcntl, "lockf", lacking)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with (tmp_path / "train.npy").open("wb") as file:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
        assert not teacher_cache._lock(file)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        with pytest.raises(UserError, match="on one of them"):
            teacher_cache._lock(file)
