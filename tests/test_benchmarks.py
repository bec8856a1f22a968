"""The accuracy, learning and rotation benchmarks, on a tiny model."""

from pathlib import Path

import pytest
import tiny
from runs import BEFORE

from benchmarks import accuracy, contenders, costs, gpu_check, learning, protocol, rotation
from stages.core import params
from stages.core.errors import UserError


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("method", ["stock_loop", "nncf_on_ir", "compress"])
def test_a_contender_is_timed_and_scored(project, monkeypatch, method):
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT))
    monkeypatch.setattr(contenders, "run_stages", lambda *names: project.run(*names) or 60.0)
    project.run("resolve", "preflight", "corpus", "tokenize", "rotate", "export_original")
    project.run("tune_float")
    found = contenders.run(method, Path("data/eval_prompts.txt"), 2)
    assert found["seconds"] > 0 and 0.001 < found["kl"] < 0.1
    assert f"| {found['kl']:.4f} |" in accuracy.table({"stock": found})
    for name in ["openvino", "compressed-tensors"] * (method == "compress"):
        written = contenders.run(name, Path("data/eval_prompts.txt"), 2)
        assert written["kl"] == pytest.approx(found["kl"], rel=0.01)


def test_results_of_another_protocol_are_not_mixed_in(project):
    Path("results.json").write_text('{"protocol": ["a"], "results": {"rtn": {"kl": 1}}}')
    assert protocol.earlier_results(["a"]) == {"rtn": {"kl": 1}}
    with pytest.raises(UserError, match="another --folder"):
        protocol.earlier_results(["b"])


def test_each_cut_in_bits_shows_in_its_column_of_the_rotation_table(project):
    project.set({"rotate.method": "hadamard"})
    project.run("resolve", "preflight", "corpus", "tokenize")
    project.run(*BEFORE[4:], "export_initial")
    found = rotation.score(Path("data/eval_prompts.txt"), 2)
    assert 0 < found["kl"] < found["A8, KV4"] and found["A8, KV8"] < found["A8, KV4"]
    assert found["kl"] != found["W4A8, simulated"] < found["W4A4, simulated"]
    assert f"| rtn | hadamard | {found['kl']:.4f} |" in rotation.table({"hadamard-rtn": found})


def test_each_way_of_absorbing_is_set_beside_float_lora(project, monkeypatch):
    monkeypatch.setattr(contenders, "run_stages", lambda *names: project.run(*names) or 60.0)
    Path("text.txt").write_text("".join(f"{n}. Orla keeps the light.\n" for n in range(400)))
    project.set({"finetune.objective": "sft", "compress.init": "gptq", "data.source": "text.txt"})
    project.set({"lr": 5e-3, "compress.calibration_samples": 24})
    rows = learning.measure(params.load().model_dump())
    unrounded, quantizer, reround = rows.values()
    assert quantizer.before == reround.before != unrounded.before
    assert reround.after < quantizer.after < quantizer.before
    assert reround.after == pytest.approx(
        unrounded.after, abs=0.1 * (unrounded.before - unrounded.after)
    )
    assert f"| {unrounded.before - unrounded.after:.4f} | 1.00 |" in learning.table(rows)


def test_the_gpu_check_runs_at_a_tiny_size_and_writes_what_to_send(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTEST_ADDOPTS", "tests/quant/test_gptq.py")  # Collecting all takes long.
    monkeypatch.setattr(gpu_check.devices, "placement", lambda _: gpu_check.devices.CPU)
    monkeypatch.setattr("sys.argv", ["gpu_check", "--report", str(tmp_path / "report.txt")])
    gpu_check.main()
    report = (tmp_path / "report.txt").read_text()
    assert report.count("passed after") == 3 and "gptq: " in report and "torch 2." in report
    assert "| Stock NNCF loop" in report and "| Ours, adapters" in report
    assert "With a bug report, send" in capsys.readouterr().out


def test_the_gpu_check_predicts_whole_models_from_one_block():
    assert gpu_check.prediction(11.25).endswith("6 minutes for an 8B model, and 117 for a 70B.")


def test_a_blocks_costs_do_not_grow_with_its_batches_or_its_experts():
    def counted(experts):
        shape = {"hidden_size": 128, "moe_intermediate_size": 64, "num_attention_heads": 4}
        shape |= {"num_key_value_heads": 2, "num_experts": experts, "num_experts_per_tok": experts}
        return costs.count("qwen3_moe", shape)

    few, many = counted(2), counted(8)
    assert 0 < few["rounding"] == many["rounding"] < few["launches"] and not many["activations"]
    assert 0 < few["waits"] == many["waits"] <= 50 and many["uploaded"] > few["uploaded"]


def test_a_part_of_the_gpu_check_that_overruns_is_stopped_and_fails():
    passed, text = gpu_check._run(["timeit", "import time; time.sleep(60)"], 0.5, gpu=False)
    assert not passed and "out of time" in text
