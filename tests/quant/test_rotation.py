import json
import shutil
from functools import partial
from pathlib import Path

import loopback
import numpy as np
import pytest
import tiny
import torch
import transformers
from runs import STAGES, crash
from students import assert_same

from benchmarks import in_memory
from stages.core.data import batches
from stages.core.errors import UserError
from stages.core.model import devices, forward, loading
from stages.core.model.ranks import ALONE
from stages.core.quant.rotation import cayley, fusion, hadamard, low_bit_forward, residual_roles
from stages.core.quant.settings import Compress
from stages.core.train import loop
from stages.core.train.objectives import CrossEntropy, TokenObjective

pytestmark = pytest.mark.usefixtures("few_kinds")
CPU = devices.CPU.device
DATA = tiny.random_examples([24] * 4)
TOKENS = batches.collate(DATA, range(4), CPU).tokens
FOLDER = Path("out/rotation")
UNTIL_ROTATED = "resolve", "preflight", "tokenize", "calibration", "teacher", "rotate"
LEARNED = {"rotate.method": "learned", "rotate.steps": 6, "rotate.lr": 2e-3}
ROTATABLE = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_size": 96},
    "mistral": {"head_dim": 24},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "phi3": {},
}


def uneven(architecture):
    """A new model's norms and biases are constant, which would hide most mistakes."""
    model = tiny.model(architecture, **ROTATABLE[architecture])
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.add_(0.3 * torch.randn_like(weight))
    return model


def assert_orthogonal(matrix, tolerance):
    assert (matrix.double().T @ matrix.double() - torch.eye(len(matrix))).abs().max() < tolerance


@pytest.mark.parametrize("order", [1, 2, 28, 64, 96, 576, 896, 960, 4864])
def test_hadamard_matrices_are_orthogonal_and_flat(order):
    matrix = hadamard.random(order, torch.Generator().manual_seed(0))
    probe = torch.randn(order, 8, dtype=torch.float64)
    torch.testing.assert_close(matrix.T @ (matrix @ probe), probe)
    assert (matrix.abs() * order**0.5 - 1).abs().max() < 1e-12


@pytest.mark.parametrize("order", [7, 50, 92])
def test_any_other_order_gets_a_seeded_orthogonal_matrix(order):
    one, same, other = (hadamard.random(order, torch.Generator().manual_seed(s)) for s in (1, 1, 2))
    assert_orthogonal(one, 1e-12)
    assert torch.equal(one, same) and not torch.equal(one, other)


@pytest.mark.parametrize("architecture", ROTATABLE)
def test_learned_rotations_stay_orthogonal_and_keep_the_float_logits(
    project, tmp_path, monkeypatch, architecture
):
    falling = iter(range(99, 0, -1))  # So the last state is kept, whatever rounding's noise does.
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": next(falling)})
    folder = tiny.save(tmp_path / architecture, architecture)
    uneven(architecture).save_pretrained(folder)
    project.set(LEARNED | {"model": str(folder), "rotate.steps": 12})
    project.run(*UNTIL_ROTATED)
    model, matrices = uneven(architecture), fusion.read(FOLDER)
    for key, start in fusion.random(residual_roles.find(model), 0).items():
        assert_orthogonal(matrices[key], 1e-5)
        assert (matrices[key] - start).abs().max() > 1e-3
    expected, before = model(TOKENS).logits, uneven(architecture).state_dict()
    changed = {name: make() for name, make in fusion.replacements(model, matrices, CPU).items()}
    loading.apply_weights(model, changed)
    assert forward.relative_error(model(TOKENS).logits, expected) < 2e-5
    assert changed.keys() == {n for n, w in model.state_dict().items() if not w.equal(before[n])}


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_the_gradient_is_that_of_autograd_through_the_whole_model(architecture):
    rounding = partial(low_bit_forward.fake_quantize_weight, bits=4, group_size=32, symmetric=False)
    plain = uneven(architecture)
    start = fusion.random(wired := residual_roles.find(plain), 0)
    learner = cayley.learner(uneven(architecture), start, rounding, devices.CPU, ALONE)
    angles = dict(zip(start, learner.parameter_groups(0, 0)[0]["params"], strict=True))
    for one in angles.values():
        one.data.normal_(std=0.02)
    learner.refresh()
    loop.accumulate(learner, TokenObjective(DATA, CrossEntropy(None)), range(4), 3)

    loading.untie(plain)
    twins = {key: one.detach().clone().requires_grad_() for key, one in angles.items()}
    matrices = {key: cayley._cayley_map(start[key], one) for key, one in twins.items()}
    gains, weights = fusion.take_gains(plain, wired), {}
    for name, role in wired.roles.items():
        inner = fusion.within_block(plain.get_parameter(name), role, gains, matrices)
        exact = fusion.along_stream(inner, role, matrices["r1"])
        stored = learner.model.get_parameter(name).detach()
        weights[name] = stored + exact - exact.detach()
        if name.endswith("proj.weight"):  # A group's error grows with its length.
            lengths = exact.reshape(-1, 32).norm(dim=1, keepdim=True)
            error = (stored - exact.detach()).reshape(-1, 32)
            weights[name] = weights[name] + (error * (lengths / lengths.detach() - 1)).view_as(
                exact
            )
    loss = torch.func.functional_call(plain, weights, TOKENS, {"labels": TOKENS}).loss
    (loss * 23 / 24).backward()
    assert_same(*({key: one.grad for key, one in both.items()} for both in (angles, twins)), 1e-3)


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
@pytest.mark.parametrize("group_size", [-1, 32, 64])
def test_simulated_weights_are_those_of_plain_rounding(mode, group_size):
    make = partial(tiny.model, hidden_size=96)
    settings = Compress(mode=mode, init="rtn", group_size=group_size)
    fitted = in_memory.compress(make(), DATA, settings)
    for name in ("model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"):
        weight = make().get_parameter(name)
        found = low_bit_forward.fake_quantize_weight(weight, 4, group_size, mode == "int4_sym")
        expected = fitted.tensors[name].dequantize()
        assert (found - expected).norm() < 0.3 * (weight - expected).norm()


@pytest.mark.parametrize("smooth", [False, True])
def test_rounding_sends_its_error_back_to_what_sets_the_step(smooth):
    values = torch.tensor([[-1.0, 0.4, 2.0], [0.0, 0.0, 0.0]], requires_grad=True)
    found = low_bit_forward.fake_quantize(values, 2, smooth=smooth)
    assert found.tolist() == [[-1, 0, 2], [0, 0, 0]]
    found.sum().backward()
    growth = values[0].detach() / 5.16 if smooth else torch.tensor([-1, 0, 1]) / 3
    torch.testing.assert_close(values.grad, torch.stack([1 - 0.4 * growth, torch.ones(3)]))


@pytest.mark.parametrize("kind", [0, 1], ids=["activations", "kv"])
def test_fewer_simulated_bits_cost_more_and_leave_nothing_behind(kind):
    model = tiny.model()
    exact, errors = model(TOKENS).logits, []
    for bits in (16, 8, 4):
        with low_bit_forward.low_bits(model, *((bits, 16) if kind == 0 else (16, bits))):
            errors.append(forward.relative_error(model(TOKENS).logits, exact))
    assert errors[0] == 0 and 8 < errors[2] / errors[1] < 30
    assert model(TOKENS).logits.equal(exact)


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [("gpt2", "not laid out"), ("gemma2", "feedforward_layernorm"), ("stablelm", "no RMSNorm")],
)
def test_an_architecture_that_would_change_is_refused_at_once(
    project, tmp_path, architecture, reason
):
    project.set(LEARNED | {"model": str(tiny.save(tmp_path / "model", architecture))})
    with pytest.raises(SystemExit, match=f"cannot be rotated: .*{reason}.*rotate.method to none"):
        project.run("resolve", "preflight")


def test_what_the_layout_does_not_show_is_caught_in_the_logits(monkeypatch):
    def odd(_):
        model = tiny.model()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.relu())
        return model

    monkeypatch.setattr(loading, "load_mapped", odd)
    matrices = fusion.random(residual_roles.find(tiny.model()), 0)
    with pytest.raises(UserError, match="its logits would change"):
        fusion.check_streamed(Path(), matrices, TOKENS, CPU)


def test_learning_resumes_and_distributes(project, steps):
    def result():
        found = fusion.read(FOLDER), project.read(FOLDER / "loss.csv")
        shutil.rmtree(FOLDER)
        return found

    project.set(
        LEARNED | {"rotate.checkpoint_seconds": 1e-9, "rotate.gradient_checkpointing": True}
    )
    project.set({"rotate.activation_bits": 12, "rotate.kv_bits": 12})
    project.run(*UNTIL_ROTATED)
    expected = result()
    steps.taken, steps.before = 0, {5: crash}
    with pytest.raises(SystemExit, match="crash"):
        project.run("rotate")
    project.run("rotate")
    found = result()
    assert steps.taken == 7 and found[1] == expected[1]
    assert_same(found[0], expected[0], 0)
    for sharding in ("ddp", "fsdp"):
        project.set({"finetune.sharding": sharding})
        assert loopback.run("rotate") is None
        found = result()
        assert found[0].keys() == expected[0].keys()
        # A last digit may flip a weight's rounding, and from there on two runs drift apart.
        ours, theirs = (
            np.loadtxt(run[1].splitlines()[1:3], delimiter=",") for run in (found, expected)
        )
        np.testing.assert_allclose(ours[0], theirs[0], rtol=2e-3)
        np.testing.assert_allclose(ours[1], theirs[1], rtol=3e-2)


def test_a_rotated_model_is_tuned_and_exported(project):
    project.set(LEARNED | {"compress.init": "gptq", "compress.calibration_samples": 32})
    project.set({"data.samples": 96, "data.validation_samples": 32, "data.test_samples": 16})
    project.set({"lr": 3e-4, "wwb.samples": 0})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert 0 < metrics["kl"] < metrics["initial"]["kl"] < 0.05 and metrics["runtime_kl"] < 1e-6
    assert not json.loads(project.read("out/model/config.json"))["tie_word_embeddings"]


def test_a_rotated_float_model_is_an_ordinary_checkpoint(project):
    project.set({"rotate.method": "hadamard", "compress.mode": "none", "finetune.epochs": 0})
    project.run(*UNTIL_ROTATED[:-1], "tune_float", "rotate", "export_float")
    saved = transformers.AutoModelForCausalLM.from_pretrained("out/float_export").requires_grad_(
        False
    )
    assert forward.relative_error(saved(TOKENS).logits, tiny.model()(TOKENS).logits) < 2e-5
    assert not saved.lm_head.weight.allclose(tiny.model().lm_head.weight, atol=1e-2)


def test_nothing_to_learn_is_refused(project):
    project.set(LEARNED | {"rotate.weight_bits": 16})
    with pytest.raises(SystemExit, match=r"\n  with 16 bits throughout there is nothing to learn"):
        project.run("resolve")
