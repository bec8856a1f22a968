"""The GGUF entries: their files, sizes and scores, beside llama.cpp's own."""

import itertools
import json
import math
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import families
import pytest
import tiny
import torch
from runs import STAGES
from test_files import needs_llama_cpp, written

from benchmarks import llama_cpp
from stages.core.data import examples
from stages.core.formats import settings as formats
from stages.core.formats.gguf import TYPES, menu, sizes, stock_types, tensors, writer
from stages.core.formats.gguf.codebooks import CODEBOOK_GRIDS
from stages.core.formats.openvino import families as exportable
from stages.core.model import loading
from stages.core.pipeline.settings import Params
from stages.core.quant import planning, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.grid import round_to_nearest

WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_attention_heads": 8}
WIDE |= {"initializer_range": 0.04}


def scores():
    return json.loads(Path("metrics/eval.json").read_text())["formats"]


def planned_grids(entry, model, matrices):
    counted = sizes.count(
        entry := formats.parse(entry), model, writer.Header("", tiny.tokenizer(), {})
    )
    return planning.make(menu.menu(entry, Params(), model, matrices, counted), matrices).grids


def test_each_type_is_judged_as_llama_cpp_would(project):
    project.set({"model": str(tiny.save(Path("m"), **WIDE)), "finetune.epochs": 0})
    project.set({"export.formats": ["gguf-q3_k", "gguf-0.8"], "gates.max_kl": 1e-4})
    project.set({"compress.init": "gptq", "compress.calibration_samples": 24, "wwb.samples": 0})
    project.run(*STAGES)
    (named, sized), card = scores().values(), project.read("out/gguf/README.md").decode()
    assert project.read("out/gguf/model.gguf") == project.read("out/gguf/Q3_K_M.gguf")
    assert project.read("out/gguf/Modelfile").startswith(b"FROM ./model.gguf\n")
    assert 0.99 * 0.8e6 < Path("out/gguf/0.8.gguf").stat().st_size <= 0.8e6
    assert named["worst_kl"] > 2 * sized["worst_kl"] > 0
    assert not named["passed"] and re.search(r"FAILED: .*gguf-q3\\?_k: KL", card)
    assert f"{sized['kl_by_kind']['code']:.4f}" in card and "(ladder.svg)" in card

    project.set({"export.formats": ["gguf-q3_k"]})
    project.run("resolve", "evaluate")
    assert scores()["gguf-q3_k"]["kl"] == named["kl"]
    assert sorted(f.stem for f in Path("out/gguf").glob("*.gguf")) == ["Q3_K_M", "model"]
    if not llama_cpp.is_installed():
        return
    original, kls, made = loading.load(Path("m")), [], Path("out/gguf/Q3_K_M.gguf")
    for example in examples.read(Path("out/tokens"), "test"):
        tokens, found = llama_cpp.tokens_and_logits(made, tiny.tokenizer().decode(example.tokens))
        log_p = original(torch.tensor([tokens])).logits[0].log_softmax(-1)
        kls += (log_p.exp() * (log_p - found.log_softmax(-1))).sum(-1).tolist()
    assert sum(kls) / len(kls) == pytest.approx(named["kl"], rel=0.05)


def test_the_tuned_model_of_a_family_that_openvino_lacks_is_rounded_within_the_budget(
    project, monkeypatch
):
    monkeypatch.setattr(exportable, "_exporter", lambda *_: None)
    Path("short.txt").write_text("".join(f"{n}. Orla keeps the light.\n" for n in range(400)))
    project.set({"export.formats": ["gguf"], "compress.size_mb": 0.075, "wwb.samples": 0})
    project.set({"finetune.objective": "sft", "data.source": "short.txt", "lr": 5e-3})
    project.set({"data.test_samples": 10})  # the fewest on which a gate may pass
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics["size_mb"] <= 0.075 and metrics["passed"]
    assert metrics["kl_to_float"] < metrics["kl_to_original"] / 2
    assert metrics["loss"] < metrics["original"]["loss"] - 0.1
    project.set({"export.formats": ["gguf", "openvino"]})
    with pytest.raises(SystemExit, match=r"cannot export llama.*another format in export\.formats"):
        project.run("resolve", "preflight")


def test_a_name_keeps_the_speed_of_llama_cpps_file_and_a_size_does_not():
    model = loading.skeleton(tiny.model(**WIDE | {"hidden_size": 288, "vocab_size": 1024}).config)
    matrices = schemes.inventory_of(model)
    # The head is the fastest in 8 bits, and here it would do with the fewest.
    kls = {name: 1e-3 if "layers" in name else 1e-5 for name in matrices}
    matrices = {n: replace(m, kl=[[kls[n]] * 4] * 2) for n, m in matrices.items()}

    def planned(kind):
        grids = planned_grids(f"gguf-{kind}", model, matrices).items()
        size = sum(grid.bytes(model.get_parameter(n).numel()) for n, grid in grids)
        time = sum(menu._TIMES[grid.name] * model.get_parameter(n).numel() for n, grid in grids)
        return size, time, sum(matrices[n].predicted_kl(grid, True) for n, grid in grids)

    entries = tensors.of(model)
    stock = stock_types.of(entries, model.config, "IQ4_NL")
    counts = [(stock[n], math.prod(e.shape)) for n, e in entries.items() if len(e.shape) > 1]
    their_size = sum(writer.tensor_bytes((count,), kind) for kind, count in counts)
    size, time, kl = planned("IQ4_NL")
    assert size <= their_size
    assert time <= 1.08 * sum(menu._TIMES[kind] * count for kind, count in counts)
    _, free_time, free_kl = planned((their_size + 2e4) / 1e6)
    assert free_kl < kl and free_time > time


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", {"num_hidden_layers": 17, "intermediate_size": 256}),
        ("qwen2", {"num_key_value_heads": 4, "intermediate_size": 288}),
        ("phi3", {"num_hidden_layers": 9, "intermediate_size": 256}),
        ("qwen3_5_text", {"linear_num_value_heads": 8}),
        ("mixtral", {"intermediate_size": 256}),
    ],
)
def test_a_name_gives_a_file_no_larger_than_llama_quantize_makes(tmp_path, family, more):
    save = families.save if family in families.ALL else tiny.save
    checkpoint = save(
        tmp_path / "model", family, **{"hidden_size": 256, "num_attention_heads": 8} | more
    )
    source, model = written(tmp_path, checkpoint, QuantizedModel()), loading.load_mapped(checkpoint)
    matrices = schemes.inventory_of(model)
    entries, text = tensors.of(model), "Orla keeps the light. " * 20
    importance = ["--imatrix", llama_cpp.importance(source, text, 32)]
    for name in set(TYPES) - {"F16"}:
        needs_it = name.startswith(("IQ2", "IQ3_XXS", "Q2_K_S"))
        command = ["llama-quantize", "--dry-run", *importance * needs_it, source, name]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        rows = re.findall(r"\] (\S+) +- \[.*type = +(\w+),(?:.*\((\w+)\))?", log)
        theirs = {key: (new or old).upper() for key, old, new in rows}
        stock = stock_types.of(entries, model.config, name)
        stored, allowed = (
            sum(writer.tensor_bytes(entry.shape, types[key]) for key, entry in entries.items())
            for types in (theirs, stock)
        )
        assert 0.99 * stored <= allowed <= stored, name
    assert planned_grids("gguf-Q8_0", model, matrices).keys() == matrices.keys()


@needs_llama_cpp
def test_llama_cpp_computes_with_our_weights_on_every_codebook(tmp_path):
    checkpoint = tiny.save(tmp_path / "model", **WIDE | {"intermediate_size": 256})
    model, grids = loading.load(checkpoint), itertools.cycle(CODEBOOK_GRIDS.values())
    rounded = {
        name: round_to_nearest(model.get_parameter(name).data, next(grids))
        for name in schemes.inventory_of(model)
    }
    file = written(tmp_path, checkpoint, QuantizedModel(rounded))
    tokens, logits = llama_cpp.tokens_and_logits(file, "Orla keeps the light.")
    unrounded = model(torch.tensor([tokens])).logits[0]
    for name, weight in rounded.items():
        model.get_parameter(name).data.copy_(weight.dequantize())
    expected = model(torch.tensor([tokens])).logits[0]
    assert (logits - expected).norm() < 0.1 * (unrounded - expected).norm()


def test_a_size_reaches_down_to_about_two_bits():
    config = tiny.model(**WIDE | {"intermediate_size": 256}).config
    matrices = schemes.inventory_of(model := loading.skeleton(config))
    matrices = {n: replace(m, kl=[[1e-3] * 4] * 2) for n, m in matrices.items()}
    header = writer.Header("", tiny.tokenizer(), {})
    counted = sizes.count(formats.parse("gguf-1"), model, header)
    weights = sum(matrix.rows * matrix.columns for matrix in matrices.values())
    size = counted["float_bytes"] + counted["header_bytes"] + 2.2 * weights / 8
    grids = planned_grids(f"gguf-{size / 1e6:.6f}", model, matrices)
    assert 2.06 < planning.bits_per_weight(grids, matrices) < 2.3
