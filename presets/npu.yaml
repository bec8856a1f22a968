# The scheme that OpenVINO's guide asks for on an NPU, where it has not been run: symmetric 4 bits by
# whole rows. If 128 divides your model's widths, `group_size: 128` is more accurate.
compress:
  mode: int4_sym
  group_size: -1
export:
  device: npu
