"""Each format's reader gives back the weights that were written. Every score rests on that."""

import itertools

import families
import gguf
import pytest
import tiny
import torch
from codes import export_in, mixed, of_layers, write

from stages.core.formats.gguf import FILE, reader
from stages.core.formats.gguf.grids import GRIDS
from stages.core.formats.openvino import ir, tracing
from stages.core.model import devices, loading, streaming, structure
from stages.core.quant import grid, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.rotation import fusion, residual_roles
from stages.core.quant.settings import Compress

SETTINGS = {
    "asymmetric": Compress(group_size=32),
    "symmetric": Compress(mode="int4_sym", group_size=32, embedding_bits=4),
    "whole rows": Compress(group_size=-1, embedding_bits=4),
    "8 bits": Compress(mode="int8"),
    "float": Compress(mode="none"),
}
# Phi's layers are fused, Gemma adds 1 to its norms, and GPT-2's layers are transposed.
DENSE = {
    "openvino": ["llama", "qwen2", "gemma2", "gpt2"],
    "gguf-codes": ["llama", "qwen2", "phi3"],
    "compressed-tensors": ["llama", "qwen2", "phi3", "gemma2"],
}
IN_GGUF = ["qwen3_moe", "mixtral", "qwen3_5_text", "granite_dense", "gemma3", "qwen3_5"]
# The families' whole runs hold the others against OpenVINO itself.
IN_OPENVINO = ["qwen3_moe", "gpt_oss", "lfm2", "qwen3_5_text", "granite_hybrid", "gemma3"]
CASES = [(entry, family) for entry, dense in DENSE.items() for family in dense]
CASES += [("gguf-codes", family) for family in IN_GGUF]
CASES += [("openvino", family) for family in IN_OPENVINO]


def saved(folder, family, **overrides):
    if family in families.ALL:
        return families.save(folder, family, **overrides)
    families.varied(tiny.model(family, **overrides)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def tuned(checkpoint, grids_of, rotated=False):
    """Every weight differs from the checkpoint's, so one that the reader leaves out shows."""
    model = loading.load_mapped(checkpoint)
    if rotated:
        rotations = fusion.random(residual_roles.find(model), 0)
        changed = fusion.replacements(model, rotations, devices.CPU.device)
        loading.apply_weights(model, {name: make() for name, make in changed.items()})
    grids, tunable, codes = grids_of(model), structure.tunable(model), QuantizedModel()
    for name, weight in model.named_parameters():
        moved = weight.float() + 0.02 * torch.randn(weight.shape)
        if name in grids:
            codes.tensors[name] = grid.round_to_nearest(moved, grids[name])
        elif name in tunable:  # Every format holds these numbers, also with 1 added.
            codes.weights[name] = (moved * 128).round() / 128
    return codes


def assert_read_back(export, codes):
    def loaded(changes):
        model = loading.load_mapped(export.served.checkpoint)
        model = streaming.stream(model, changes(model), resident_bytes=streaming.ALL)
        return dict(model.named_parameters())

    if export.entry.name == "openvino":  # The writer would also compile and run it.
        ir.write(export.folder, export.prepared / ir.TRACE, codes)
    else:
        write(export, codes)
    expected = loaded(lambda _: codes.replacements())
    read = loaded(lambda model: export.entry.reader.weights(export, model, torch.device("cpu")))
    assert read.keys() == expected.keys()
    for name, weight in expected.items():
        allowed, scheme = 0, codes.schemes().get(name)
        if export.entry.name.startswith("gguf") and name.endswith("A_log"):
            allowed = 1e-6  # The file holds its exponential.
        elif export.entry.name == "gguf-codes" and scheme and not scheme.symmetric:
            steps = codes.tensors[name].scales.float().repeat_interleave(scheme.group_size, -1)
            allowed = 0.008 * steps  # A zero point becomes a base in fp16.
        assert ((read[name] - weight).abs() <= allowed).all(), (export.prepared.name, name)


def grids_for(entry, settings):
    def grids_of(model):
        floats = schemes.embeddings(model) if entry == "compressed-tensors" else ()
        return {n: s for n, s in schemes.assign(model, settings).items() if n not in floats}

    return grids_of


@pytest.mark.parametrize(("entry", "family"), CASES)
def test_every_scheme_is_read_back(tmp_path, entry, family):
    torch.manual_seed(0)
    if entry == "openvino":
        families.or_skip(family)
    more = {"norm_topk_prob": True} if family == "qwen3_moe" else {}
    checkpoint, traced = saved(tmp_path / "model", family, **more), None
    if entry == "openvino":
        tracing.write(traced := tmp_path / "traced", checkpoint)
    names = SETTINGS if family in ("llama", "qwen3_moe") else ("asymmetric", "symmetric", "float")
    cases = {name: tuned(checkpoint, grids_for(entry, SETTINGS[name])) for name in names}
    if family in ("llama", "qwen2"):  # A rotation unties Llama's head.
        for name in ("asymmetric", "float"):
            grids_of = grids_for(entry, SETTINGS[name])
            cases[f"{name}, rotated"] = tuned(checkpoint, grids_of, rotated=True)
        cases["mixed"] = tuned(checkpoint, lambda _: mixed(checkpoint).schemes())
        if entry == "compressed-tensors":
            cases["mixed"] = tuned(checkpoint, lambda _: of_layers(mixed(checkpoint)).schemes())
    for name, codes in cases.items():
        if codes.tensors or entry != "compressed-tensors":
            assert_read_back(export_in(tmp_path / name, entry, checkpoint, traced), codes)


def test_awqs_input_scales_are_read_back(tmp_path, checkpoint, traced):
    codes = tuned(checkpoint, grids_for("openvino", SETTINGS["asymmetric"]))
    for name in ("model.layers.0.mlp.down_proj.weight", "model.layers.1.self_attn.k_proj.weight"):
        codes.input_scales[name] = 0.5 + torch.rand(codes.tensors[name].shape[1])
    assert_read_back(export_in(tmp_path, "openvino", checkpoint, traced), codes)


@pytest.mark.parametrize("entry", DENSE)
def test_weights_that_nothing_changed_are_read_as_they_are_stored(
    tmp_path, checkpoint, traced, entry
):
    layer = "model.layers.0.mlp.up_proj.weight"
    write(
        export := export_in(tmp_path, entry, checkpoint, traced),
        QuantizedModel({layer: mixed(checkpoint).tensors[layer]}),
    )
    model = loading.load_mapped(checkpoint)
    read = export.entry.reader.weights(export, model, torch.device("cpu"))
    for name, weight in model.named_parameters():
        if name != layer:
            assert read[name]().float().equal(ir.as_stored(weight).float()), name


def test_each_of_llama_cpps_grids_is_read_back_and_so_is_bf16(tmp_path):
    checkpoint = families.save(
        tmp_path / "model", "mixtral", hidden_size=256, head_dim=64, num_hidden_layers=4
    )

    def grids_of(model):
        matrices, kinds = schemes.inventory_of(model), itertools.cycle(GRIDS.values())
        stacks = dict.fromkeys(m.stack for m in matrices.values() if m.columns == 256)
        of_stack = dict(zip(stacks, kinds, strict=False))
        assert set(of_stack.values()) == set(GRIDS.values())
        return {name: of_stack[m.stack] for name, m in matrices.items() if m.stack in stacks}

    codes = QuantizedModel(tuned(checkpoint, grids_of).tensors)
    assert_read_back(export := export_in(tmp_path, "gguf", checkpoint), codes)

    whole, skipping = (
        kind(export.folder / FILE) for kind in (gguf.GGUFReader, reader._TensorsAlone)
    )
    assert "BF16" in {tensor.tensor_type.name for tensor in whole.tensors}
    assert list(map(plain, skipping.tensors)) == list(map(plain, whole.tensors))
    # The package still calls the method that skips the arrays.
    assert len(skipping.fields["tokenizer.ggml.tokens"].parts) == 3
    assert skipping.fields.keys() == whole.fields.keys()


def plain(tensor):
    return tensor.name, tensor.tensor_type, tensor.shape.tolist(), tensor.data_offset
