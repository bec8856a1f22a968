# The scheme that OpenVINO's guide asks for on an NPU: symmetric 4 bits by
# whole rows. If 128 divides your model's widths, `group_size: 128` is more accurate.
# It has not been run on an NPU. The scores are measured on the CPU.
compress:
  mode: int4_sym
  group_size: -1
export:
  device: npu
