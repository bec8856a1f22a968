"""OpenVINO must know an export's experts as such, or it widens them all and runs each one."""

import math

import families
import openvino
import pytest
from codes import export_in, write

from stages.core.formats.openvino import ir, runtime, tracing
from stages.core.model import loading
from stages.core.quant import grid, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress


@pytest.mark.parametrize("family", ["granitemoe", "granite_hybrid", "qwen3_moe", "gpt_oss"])
def test_the_runtime_multiplies_experts_in_their_four_bits(tmp_path, family):
    checkpoint = families.save(tmp_path / "model", families.or_skip(family))
    tracing.write(traced := tmp_path / "traced", checkpoint)
    model = loading.load_mapped(checkpoint)
    chosen = schemes.assign(model, Compress(group_size=32))
    codes = {
        name: grid.round_to_nearest(model.get_parameter(name), s) for name, s in chosen.items()
    }
    write(export := export_in(tmp_path, "openvino", checkpoint, traced), QuantizedModel(codes))

    compiled = openvino.compile_model(ir.read(export.folder), "CPU", runtime.exact_properties())
    routed = [
        (node.get_input_element_type(1).get_type_name(), math.prod(node.get_input_shape(1)))
        for node in compiled.get_runtime_model().get_ops()
        if node.get_rt_info()["layerType"].astype(str) == "GatherMatmul"
    ]
    assert {kind for kind, _ in routed} == {"u4"}
    experts = [weight.shape.numel() for name, weight in codes.items() if ".experts." in name]
    assert sum(count for _, count in routed) == sum(experts)
