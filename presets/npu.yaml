# The default recipe with the scheme that OpenVINO's guide asks for on an NPU: symmetric 4 bits by
# whole rows. If 128 divides your model's widths, `group_size: 128` is more accurate.
# It has not been run on an NPU. The scores are measured on the CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 2.0e-4
runtime:
  dtype: auto
data:
  source: self
  config: null
  split: train
  column: text
  samples: 112
  seqlen: 128
  validation_samples: 16
  test_samples: 32
teacher:
  model: null
rotate:
  method: none
  weight_bits: 4
  activation_bits: 16
  kv_bits: 16
  steps: 64
  batch_size: 8
  microbatch_size: 4
  gradient_checkpointing: false
compress:
  mode: int4_sym
  group_size: -1
  size_mb: null
  embedding_bits: 8
  keep_8bit: []
  init: gptq
  lora_rank: 64
  calibration_samples: 104
finetune:
  objective: distill
  trainable: adapters
  absorb: auto
  epochs: 1
  skip_calibrated: true
  batch_size: 8
  microbatch_size: 4
  frozen_share: auto
  scale_lr: 2.0e-4
  schedule: linear
  gradient_checkpointing: false
  select_by: loss
wwb:
  max_new_tokens: 48
export:
  device: npu
