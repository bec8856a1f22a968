"""The benchmarks, on tiny models and on tensors without values."""

import copy
import json
from pathlib import Path

import pytest
import tiny
from runs import STAGES

from benchmarks import (
    accuracy,
    contenders,
    costs,
    counted_work,
    gpu_check,
    hollow,
    in_memory,
    learning,
    peaks,
    pipeline,
    protocol,
    random_models,
    rotation,
)
from benchmarks.measured_stage import Record
from stages.core import params
from stages.core.data import tokenization
from stages.core.errors import UserError
from stages.core.formats.gguf import vocabulary
from stages.core.model import forward, loading
from stages.core.quant.settings import Compress
from tests import emulated_gpu


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("method", ["stock_loop", "nncf_on_ir", "compress"])
def test_a_contender_is_timed_and_scored(project, monkeypatch, method):
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT))
    monkeypatch.setattr(contenders, "run_stages", lambda *names: project.run(*names) or 60.0)
    project.run(*protocol.FIRST_STAGES, "rotate")
    scores = contenders.run(method, Path("data/eval_prompts.txt"), 2)
    assert scores["seconds"] > 0 and 0.001 < scores["kl"] < 0.1
    assert f"| {scores['kl']:.4f} |" in accuracy.table({"stock": scores})
    for name in ["openvino", "compressed-tensors"] * (method == "compress"):
        written = contenders.run(name, Path("data/eval_prompts.txt"), 2)
        assert written["kl"] == pytest.approx(scores["kl"], rel=0.01)


def test_results_of_another_protocol_are_not_mixed_in(project):
    Path("results.json").write_text('{"protocol": ["a"], "results": {"rtn": {"kl": 1}}}')
    assert protocol.earlier_results(["a"]) == {"rtn": {"kl": 1}}
    with pytest.raises(UserError, match="another --folder"):
        protocol.earlier_results(["b"])


def test_each_cut_in_bits_shows_in_its_column_of_the_rotation_table(project):
    project.set({"rotate.method": "hadamard"})
    project.run(*protocol.FIRST_STAGES, "teacher", "rotate", "calibration", "sensitivity")
    project.run("compress")
    scores = rotation.score(Path("data/eval_prompts.txt"), 2)
    assert 0 < scores["kl"] < scores["A8, KV4"] and scores["A8, KV8"] < scores["A8, KV4"]
    assert scores["kl"] != scores["W4A8, simulated"] < scores["W4A4, simulated"]
    assert f"| rtn | hadamard | {scores['kl']:.4f} |" in rotation.table({"hadamard-rtn": scores})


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


def test_the_gpu_check_takes_a_tiny_model_through_every_stage(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTEST_ADDOPTS", "tests/quant/test_gptq.py")  # Collecting all takes long.
    quick = ["-Sruntime.device=cpu", "-Sexport.formats=[gguf]", "-Swwb.samples=0"]
    quick += ["-Sdata.source=data/train_prompts.txt", "-Sfinetune.epochs=0"]
    monkeypatch.setattr("sys.argv", ["gpu_check", f"--report={tmp_path}/report.txt", *quick])
    gpu_check.main()
    report = (tmp_path / "report.txt").read_text()
    assert report.count("passed after") == 2 and "torch 2." in report
    rows = [line.split(" | ")[0][2:] for line in report.splitlines() if line.startswith("| ")]
    assert {row.removesuffix("@gguf") for row in rows} == {"Stage", *STAGES, "All"}
    assert "With a bug report, send" in capsys.readouterr().out


def test_the_gpu_check_predicts_whole_models_from_one_block():
    assert gpu_check.prediction(11.25).endswith("6 minutes for an 8B model, and 117 for a 70B.")


def test_a_part_of_the_gpu_check_that_overruns_is_stopped_and_fails():
    passed, text = gpu_check.run_module(["timeit", "import time; time.sleep(60)"], 0.5)
    assert not passed and "out of time" in text


def test_a_run_that_goes_on_keeps_the_rows_of_its_finished_stages():
    first = [Record("dvc", 0), Record("resolve", 1, 2, finished=True)]
    first += [Record("teacher", 4, 30, gpu=9e9, finished=True), Record("sensitivity", 36, 20)]
    second = [
        Record("dvc", 100, 70, disk=3e9, finished=True),
        Record("resolve", 101, 5, finished=True),
    ]
    second.append(Record("sensitivity", 110, 50, gpu=5e9, finished=True))
    table = pipeline.table(first + second)
    assert "| resolve | 2 | 1 |" in table and "| teacher | 30 | 2 | 9.0 |" in table
    assert "| sensitivity, after 20 s in stopped attempts | 50 | 10 | 5.0 |" in table
    assert "| All | 82 | 13 | 9.0 |" in table and "leaves 3.0 GB" in table


def test_linked_files_count_once(tmp_path):
    (tmp_path / "first").write_bytes(bytes(2**16))
    (tmp_path / "second").hardlink_to(tmp_path / "first")
    assert peaks.disk_bytes(tmp_path) == 2**16


def test_a_random_model_with_experts_has_its_real_vocabulary_and_chats_of_one_length(tmp_path):
    config = random_models.config_of("Qwen3-30B-A3B", blocks=1)
    config.update({"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 8})
    pipeline.make_folder(tmp_path, config, pipeline.SFT)
    model, tokenizer = (
        loading.load_mapped(tmp_path / "model"),
        tokenization.load_tokenizer(tmp_path / "model"),
    )
    assert len(tokenizer) == len(model.get_input_embeddings().weight) == 151_936
    assert vocabulary.rules(tokenizer, config).splitter == "gpt-2"
    chat = json.loads((tmp_path / "data/chats.jsonl").read_text().splitlines()[0])["messages"]
    assert len(tokenizer.apply_chat_template(chat)["input_ids"]) == 2048
    with pytest.raises(UserError, match="another shape"):
        pipeline.make_folder(tmp_path, random_models.config_of("tiny"), {})


def test_hollow_tensors_give_the_counts_of_real_ones(monkeypatch, tmp_path):
    def counted(folder):
        model, data = tiny.model(num_hidden_layers=1).bfloat16(), tiny.random_examples([64] * 4)
        with emulated_gpu.emulated(monkeypatch) as gpu:
            in_memory.compress_in(
                folder, lambda: copy.deepcopy(model), data, Compress(), emulated_gpu.GPU
            )
            return gpu.costs.copy()

    real = counted(tmp_path / "real")
    monkeypatch.setattr(forward, "relative_error", lambda *_: 0.0)
    with hollow.Hollow():
        without_values = counted(tmp_path / "hollow")
    keys = "products_bf16", "products_tf32", "launches", "uploaded"
    ratios = {key: without_values[key] / real[key] for key in keys}
    assert ratios == pytest.approx(dict.fromkeys(keys, 1), abs=0.02)
    assert 1 <= without_values["peak"] / real["peak"] < 1.1


def test_a_model_beyond_the_gpu_is_counted_as_streamed_within_the_cap():
    config = random_models.config_of("Llama-3.1-8B", blocks=12)
    block, costs_at = 2 * 218_103_808, {}
    for cap in (6e9, 24e9):
        with counted_work.on_gpu(config, int(cap)) as work, work.placed():
            costs_at[cap] = work.generation(4, 32, 100)
    streamed, resident = costs_at.values()
    assert streamed["steps"] == resident["steps"] == 100
    assert streamed["peak"] < 6e9 < 12 * block + 2.1e9 < resident["peak"]
    assert resident["uploaded"] < 1e6 and streamed["uploaded"] > 100 * 6 * block
    products = 4 * (32 + 100) * 12 * block / 2 + 4 * 100 * 128_256 * 4096
    assert resident["products_bf16"] == pytest.approx(products, rel=0.02)
    assert costs.seconds(streamed) > 5 * costs.seconds(resident)


def test_a_blocks_rounding_launches_no_more_for_more_experts():
    def counted(experts):
        config = random_models.config_of("Qwen3-30B-A3B", blocks=2)
        config.update({"hidden_size": 128, "moe_intermediate_size": 64, "num_attention_heads": 4})
        config.update({"num_experts": experts, "num_experts_per_tok": 2, "head_dim": 32})
        with counted_work.on_gpu(config, 2**34) as work:
            return work.rounding(counted_work.sequences(4, 2048))[1]

    few, many = counted(2), counted(8)
    assert 0 < many["launches"] < 1.2 * few["launches"] and many["disk"] > few["disk"]
