"""The quantized tensor against its definition."""

import pytest
import torch

from stages.core.errors import UserError
from stages.core.quant import artifact, grid, tensor
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import Scheme


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("columns", [5, 24])
def test_codes_are_packed_as_one_little_endian_number(bits, columns):
    codes = torch.randint(2**bits, (3, columns), dtype=torch.uint8)
    packed = tensor.pack(codes, bits)
    for row, stored in zip(codes.tolist(), packed.tolist(), strict=True):
        number = sum(code << bits * place for place, code in enumerate(row))
        assert int.from_bytes(bytes(stored), "little") == number
    assert columns % 8 or packed.shape[1] == columns * bits // 8
    assert torch.equal(tensor.unpack(packed, bits)[:, :columns], codes)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_each_weight_goes_to_its_nearest_level_also_with_a_leading_axis(
    tmp_path, monkeypatch, bits, symmetric
):
    monkeypatch.setitem(grid._ELEMENTS_AT_ONCE, "cpu", 500)
    experts, scheme = torch.randn(3, 10, 48), Scheme(bits, 16, symmetric)
    experts[0, 0], experts[0, 1] = 0, experts[0, 1].abs()
    artifact.write(tmp_path, QuantizedModel({"w": grid.round_to_nearest(experts, scheme)}))
    found = artifact.read(tmp_path).tensors["w"]

    levels = (found.grid().low + torch.arange(2**bits)) * found.grid().step
    nearest = (experts.view(3, 10, 3, 16, 1) - levels[..., None, :]).abs().amin(-1)
    torch.testing.assert_close((found.dequantize() - experts).abs(), nearest.view_as(experts))
    assert (nearest <= found.grid().step * (1.01 if symmetric else 0.7)).all()
    assert torch.equal(
        found.dequantize()[1], grid.round_to_nearest(experts[1], scheme).dequantize()
    )
    assert found.shape == experts.shape and not found.dequantize()[0, 0].any()


@pytest.mark.parametrize(
    ("value", "cause"), [(torch.nan, "holds NaN"), (-7e4, "7e.04, which is beyond fp16's 65504")]
)
def test_a_weight_that_no_export_can_hold_is_refused_with_the_cause(value, cause):
    weight = torch.randn(2, 8)
    weight[1, 3] = value
    with pytest.raises(UserError, match=cause):
        grid.round_to_nearest(weight, Scheme(4, 8, False))
