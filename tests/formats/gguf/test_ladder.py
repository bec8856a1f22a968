"""The `export_gguf` stage: its files, their sizes and their scores, beside llama.cpp's own."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import get_args

import families
import gguf
import pytest
import tiny
import torch
from test_files import needs_llama_cpp, written

from benchmarks import llama_cpp
from stages.core.data import examples
from stages.core.formats.gguf import file, planning, settings, stock_types, tensors
from stages.core.formats.openvino import families as exportable
from stages.core.model import loading
from stages.core.pipeline import keys
from stages.core.quant import compression, schemes
from stages.core.quant.artifact import QuantizedModel

WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_attention_heads": 8}
WIDE |= {"initializer_range": 0.04}


def needed(stage):
    """Returns the stages that `dvc repro STAGE` runs, in the pipeline's order."""
    stages = keys.declared("resolve")
    wanted = {stage}
    for name in reversed(stages):
        outs = [o if isinstance(o, str) else next(iter(o)) for o in stages[name].get("outs", ())]
        deps = (dep for other in wanted for dep in stages[other].get("deps", ()))
        if any(f"{dep}/".startswith(f"{out}/") for dep in deps for out in outs):
            wanted.add(name)
    return [name for name in stages if name in wanted]


def scores():
    return json.loads(Path("metrics/gguf.json").read_text())


def test_other_formats_wait_for_no_openvino_export():
    slow = {"export_original", "export_initial", "export_tuned"}
    assert not {*slow, "compress", "finetune"} & set(needed("export_gguf"))
    assert not slow & set(needed("export_compressed_tensors"))


def test_each_type_is_rounded_once_and_judged_as_llama_cpp_would(project, monkeypatch):
    project.set({"model": str(tiny.save(Path("m"), **WIDE)), "export.formats": "gguf"})
    project.set(
        {"gguf.types": ["q3_k", 0.8], "gates.max_kl": 1e-4, "compress.calibration_samples": 24}
    )
    project.run(*needed("export_gguf"))
    first, card = scores(), project.read("out/gguf/README.md").decode()
    assert project.read("out/gguf/model.gguf") == project.read("out/gguf/Q3_K_M.gguf")
    assert project.read("out/gguf/Modelfile").startswith(b"FROM ./model.gguf\n")
    assert 0.99 * 0.8e6 < Path("out/gguf/0.8.gguf").stat().st_size <= 0.8e6
    assert first["Q3_K_M"]["worst_kl"] > 2 * first["0.8"]["worst_kl"] > 0
    assert not first["Q3_K_M"]["passed"] and "FAILED: Q3_K_M.gguf: KL" in card
    assert f"{first['0.8']['kl_by_kind']['code']:.4f}" in card and "(ladder.svg)" in card

    real, rounded = compression.on_grids, []
    monkeypatch.setattr(compression, "on_grids", lambda *a: rounded.append(a) or real(*a))
    project.set({"gguf.types": ["Q8_0", "Q3_K_M"], "gates.max_kl": 1})
    project.run("resolve", "preflight", "export_gguf")
    assert len(rounded) == 1 and scores()["Q3_K_M"]["kl"] == first["Q3_K_M"]["kl"]
    assert sorted(f.stem for f in Path("out/gguf").glob("*.gguf")) == ["Q3_K_M", "Q8_0", "model"]
    if not llama_cpp.is_installed():
        return
    original, kls, made = loading.load(Path("m")), [], Path("out/gguf/Q3_K_M.gguf")
    for example in examples.read(Path("out/tokens"), "test"):
        tokens, found = llama_cpp.tokens_and_logits(made, tiny.tokenizer().decode(example.tokens))
        log_p = original(torch.tensor([tokens])).logits[0].log_softmax(-1)
        kls += (log_p.exp() * (log_p - found.log_softmax(-1))).sum(-1).tolist()
    assert sum(kls) / len(kls) == pytest.approx(first["Q3_K_M"]["kl"], rel=0.05)


def test_the_tuned_model_of_a_family_that_openvino_lacks_is_rounded_within_the_budget(
    project, monkeypatch
):
    monkeypatch.setattr(exportable, "_exporter", lambda *_: None)
    Path("short.txt").write_text("".join(f"{n}. Orla keeps the light.\n" for n in range(400)))
    project.set({"export.formats": ["gguf", "compressed-tensors"], "compress.size_mb": 0.075})
    project.set({"finetune.objective": "sft", "data.source": "short.txt", "lr": 5e-3})
    project.set({"finetune.absorb": "quantizer"})
    project.run(*dict.fromkeys(needed("export_gguf") + needed("export_compressed_tensors")))
    found = scores()["Q4_K_M"]
    assert found["size_mb"] <= 0.075 and found["passed"]
    assert (
        found["kl_to_float"] < found["kl"] / 2 and found["loss"] < found["original"]["loss"] - 0.1
    )
    assert Path("out/compressed_tensors/model.safetensors").exists()
    with pytest.raises(SystemExit, match="dvc repro export_gguf export_compressed_tensors"):
        project.run("export_original")


def test_a_name_keeps_the_speed_of_llama_cpps_file_and_a_size_does_not():
    model = loading.skeleton(tiny.model(**WIDE | {"hidden_size": 288, "vocab_size": 1024}).config)
    header, matrices = file.Header("", tiny.tokenizer(), {}), schemes.inventory_of(model)
    # The head is the fastest in 8 bits, and here it would do with the fewest.
    kls = {name: 1e-3 if "layers" in name else 1e-5 for name in matrices}
    matrices = {n: replace(m, kl=[[kls[n]] * 4] * 2) for n, m in matrices.items()}

    def planned(kind):
        grids = planning.choose(model, matrices, header, kind).items()
        size = sum(grid.bytes(model.get_parameter(n).numel()) for n, grid in grids)
        time = sum(planning._TIMES[grid.name] * model.get_parameter(n).numel() for n, grid in grids)
        return size, time, sum(matrices[n].predicted_kl(grid, True) for n, grid in grids)

    entries = tensors.of(model)
    stock = stock_types.of(entries, model.config, "IQ4_NL")
    counts = [(stock[n], math.prod(e.shape)) for n, e in entries.items() if len(e.shape) > 1]
    their_size = sum(file.tensor_bytes((count,), kind) for kind, count in counts)
    size, time, kl = planned("IQ4_NL")
    assert size <= their_size
    assert time <= 1.08 * sum(planning._TIMES[kind] * count for kind, count in counts)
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
    matrices, header = schemes.inventory_of(model), file.Header("", tiny.tokenizer(), {})
    for name in set(get_args(settings.Name)) - {"F16", "Q2_K_S"}:  # That one needs a matrix.
        llama_cpp.run("quantize", source, theirs := tmp_path / "theirs.gguf", name, 1)
        sizes = [
            file.tensor_bytes(t.shape.tolist(), t.tensor_type.name)
            for t in gguf.GGUFReader(theirs).tensors
        ]
        stock = stock_types.of(entries := tensors.of(model), model.config, name)
        allowed = sum(file.tensor_bytes(entries[key].shape, own) for key, own in stock.items())
        assert 0.99 * sum(sizes) <= allowed <= sum(sizes), name
    assert planning.choose(model, matrices, header, "Q8_0").keys() == matrices.keys()
