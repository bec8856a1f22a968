import itertools
import shutil
from pathlib import Path

import pytest
import torch
from runs import BEFORE, column
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import in_memory
from stages.core.errors import UserError
from stages.core.evaluation import wwb
from stages.core.model import devices, forward, heads
from stages.core.pipeline import artifacts
from stages.core.pipeline.sections import Runtime
from stages.core.train import objectives
from stages.core.train.objectives import TokenObjective
from stages.core.train.schedule import rate_factor
from stages.core.train.settings import Finetune
from stages.core.train.student import Student


@pytest.fixture
def finetune(project):
    """Runs the stage with some parameters changed, and returns its manifest."""
    project.run(*BEFORE)

    def run(values):
        project.set(values)
        project.run("resolve", *["references"] * ("finetune.select_by" in values), "finetune")
        return artifacts.read_manifest(Path("out/tuned/openvino"))

    return run


def tuned():
    file = Path("out/tuned/openvino/weights.safetensors")
    return load_file(file) if file.exists() else {}


def moved():
    """Returns the kinds of tensor that tuning changed."""
    files = Path("out/compressed/openvino").glob("*.safetensors")
    start = {key: tensor for file in files for key, tensor in load_file(file).items()}
    changed = [k for k, tensor in tuned().items() if k not in start or not tensor.equal(start[k])]
    return {key.partition("/")[2] or "vectors" for key in changed}


def test_every_example_is_used_once_an_epoch_whatever_the_remainders(finetune, monkeypatch):
    seen, call = [], objectives.Distillation.__call__

    def watched(self, model, batch):
        if torch.is_grad_enabled():
            seen.extend(batch.indices)
        return call(self, model, batch)

    monkeypatch.setattr(objectives.Distillation, "__call__", watched)
    finetune({"finetune.batch_size": 7, "finetune.microbatch_size": 3})
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24)) and seen[:24] != seen[24:]
    assert column("loss", "step") == list(range(1, 9))
    assert column("validation", "step") == [0, 4, 8]

    events = EventAccumulator(str(next(Path("logs").iterdir()))).Reload()
    logged = [event.value for event in events.Scalars("train/loss")]
    assert logged == pytest.approx(column("loss", "loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("init", "calibrated", "first"), [("gptq", 14, 14), ("gptq", 20, 0), ("rtn", 14, 0)]
)
def test_self_distillation_can_skip_what_gptq_saw(project, monkeypatch, init, calibrated, first):
    seen, call = set(), objectives.Distillation.__call__

    def watched(self, model, batch):
        seen.update(batch.indices if torch.is_grad_enabled() else ())
        return call(self, model, batch)

    monkeypatch.setattr(objectives.Distillation, "__call__", watched)
    project.set({"compress.init": init, "compress.calibration_samples": calibrated})
    project.set({"finetune.skip_calibrated": True})
    project.run(*BEFORE, "finetune")
    assert seen == set(range(first, 24))


def test_equal_runs_give_equal_files(finetune, project):
    def files():
        finetune({})
        return [
            project.read(f"out/tuned/openvino/{n}") for n in ("weights.safetensors", "loss.csv")
        ]

    assert files() == files()


@pytest.mark.parametrize("values", [{"finetune.epochs": 0}, {"lr": 1.0}])
def test_the_untuned_state_is_kept_if_nothing_beats_it(finetune, values):
    assert finetune(values)["epoch"] == 0
    assert moved() == set()


@pytest.mark.parametrize(("loss", "epoch"), [(0.995, 0), (0.98, 1)])
def test_refining_gptq_is_kept_only_for_a_gain_of_one_percent(project, monkeypatch, loss, epoch):
    losses = iter([1.0, loss])
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": next(losses)})
    project.set({"compress.init": "gptq", "finetune.epochs": 1})
    project.run(*BEFORE, "finetune")
    assert artifacts.read_manifest(Path("out/tuned/openvino"))["epoch"] == epoch


def test_the_best_epoch_is_kept_and_not_the_last(finetune, monkeypatch):
    constant = {"finetune.schedule": "constant", "finetune.warmup": 0}
    losses = iter([3.0, 1.0, 3.0, 1.0, 2.0])
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": next(losses)})
    finetune(constant | {"finetune.epochs": 1})
    after_one = tuned()
    kept = finetune({"finetune.epochs": 2})
    assert (kept["epoch"], kept["validation"]) == (1, {"loss": 1.0})
    torch.testing.assert_close(tuned(), after_one, rtol=0, atol=0)


def test_selection_by_similarity_overrules_the_loss(finetune, monkeypatch):
    real, bonuses = wwb.similarity, iter([0, 10, 5])

    def favour_the_first_epoch(encoder, references, answers):
        assert len(references) == len(answers) == 3
        bonus = next(bonuses)
        return [score + bonus for score in real(encoder, references, answers)]

    monkeypatch.setattr(wwb, "similarity", favour_the_first_epoch)
    values = {"finetune.select_by": "similarity", "finetune.gradient_checkpointing": True}
    assert finetune(values)["epoch"] == 1
    assert 0 < column("validation", "similarity")[0] <= 1.00001


def test_selection_finds_an_encoder_that_has_moved(project, encoder):
    shutil.copytree(encoder, "here")
    project.set({"finetune.select_by": "similarity", "selection.similarity_model": "here"})
    project.run(*BEFORE, "references")
    project.set({"selection.similarity_model": shutil.move("here", "there")})
    project.run("resolve", "finetune")
    assert 0 < column("validation", "similarity")[0] <= 1.00001


def test_adapters_and_ranges_have_their_own_rates(finetune, monkeypatch):
    losses = iter(range(100, 0, -1))
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": next(losses)})
    finetune({"lr": 1e-3, "finetune.scale_lr": 0})
    assert moved() == {"codes"}
    finetune({"lr": 0, "finetune.scale_lr": 1e-3, "finetune.weight_decay": 0.1})
    assert "scales" in moved() and "vectors" not in moved()


@pytest.mark.parametrize(("init", "frozen"), [("gptq", True), ("rtn", False)])
def test_codes_are_frozen_by_default_after_gptq_alone(finetune, project, monkeypatch, init, frozen):
    losses = iter([3.0, 2.0, 1.0])
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": next(losses)})
    project.set({"compress.init": init})
    project.run("resolve", "calibration", "sensitivity", "compress")
    assert finetune({"lr": 3e-4})["epoch"] > 0
    assert (moved() == {"scales", "vectors"}) == frozen == ("codes" not in moved())


@pytest.mark.parametrize(("after_adapters", "kept_adapters"), [(1.0, True), (9.0, False)])
def test_the_frozen_phase_starts_from_the_best_state(
    finetune, monkeypatch, after_adapters, kept_adapters
):
    losses = iter([2.0, after_adapters, 0.5, 0.4])
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": next(losses)})
    finetune({"finetune.frozen_share": 2 / 3, "finetune.warmup": 0})
    assert column("validation", "step") == [0, 2, 3, 6]
    assert column("loss", "lr") == pytest.approx([2e-3, 1e-3, 2e-3, 1.5e-3, 1e-3, 5e-4])

    assert ("codes" in moved()) == kept_adapters


@pytest.mark.parametrize(
    "values",
    [
        {"compress.init": "gptq"},
        {"compress.init": "awq", "compress.mode": "int4_sym"},
        {"rotate.method": "hadamard", "finetune.trainable": "full"},
        {"rotate.method": "hadamard", "finetune.gradient_checkpointing": True},
    ],
)
def test_tuning_starts_from_the_stored_model_and_stores_the_tuned_one(project, monkeypatch, values):
    seen = []

    def scores(_, model, *__):
        with torch.no_grad():
            seen.append(model(tokens).logits)
        return {"loss": -len(seen)}

    tokens = torch.arange(5, 45)[None]
    monkeypatch.setattr(TokenObjective, "scores", scores)
    project.set(values | {"finetune.epochs": 1})
    project.run(*BEFORE, "finetune")
    untuned, final = (in_memory.dequantized(tuned)(tokens).logits for tuned in (False, True))
    assert forward.relative_error(untuned, seen[0]) < 1e-5
    assert forward.relative_error(final, seen[-1]) < 3e-3 < forward.relative_error(final, untuned)


def test_gradients_are_clipped(finetune, monkeypatch):
    norms, step = [], torch.optim.AdamW.step

    def watched(optimizer):
        trained = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        norms.append(float(torch.nn.utils.get_total_norm([tensor.grad for tensor in trained])))
        return step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    finetune({"finetune.max_grad_norm": 1e-2})
    assert norms == pytest.approx([1e-2] * 6, rel=1e-3) and min(column("loss", "grad_norm")) > 0.02


@pytest.mark.parametrize(("poisoned_step", "what"), [(0, "validation loss"), (2, "loss")])
def test_a_non_finite_loss_stops_the_run(finetune, monkeypatch, poisoned_step, what):
    refresh, steps = Student.refresh, itertools.count(0)

    def poisoned(student):
        refresh(student)
        if next(steps) == max(0, poisoned_step - 1):
            student.model.get_input_embeddings().weight.data[:, 0] = torch.nan

    monkeypatch.setattr(Student, "refresh", poisoned)
    monkeypatch.setattr(heads, "verified", lambda model, *_: heads.current(model))
    with pytest.raises(SystemExit, match=f"the {what} is nan at step {poisoned_step}.*Lower lr"):
        finetune({})
    assert not Path("out/tuned/openvino/manifest.json").exists()


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.854, 0.5, 0.146]), ("constant", [1] * 4)],
)
def test_rates_warm_up_and_decay(schedule, decay):
    settings = Finetune(schedule=schedule, warmup=1 / 3)
    factors = [rate_factor(done, 6, settings) for done in range(6)]
    assert factors == pytest.approx([0.5, 1, *decay], abs=1e-3)


@pytest.mark.parametrize(
    ("gpu", "bf16", "runtime", "expected"),
    [
        (False, False, Runtime(), ("cpu", torch.float32)),
        (True, True, Runtime(), ("cuda", torch.bfloat16)),
        (True, False, Runtime(), ("cuda", torch.float32)),
        (True, True, Runtime(device="cpu"), ("cpu", torch.float32)),
        (True, True, Runtime(dtype="fp32"), ("cuda", torch.float32)),
    ],
)
def test_the_choice_of_device(monkeypatch, gpu, bf16, runtime, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bf16)
    where = devices.placement(runtime)
    assert (where.device.type, where.dtype) == expected


def test_asking_for_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="no GPU"):
        devices.placement(Runtime(device="cuda"))
