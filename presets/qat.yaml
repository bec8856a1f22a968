# NNCF's own recipe, at a size for a CPU: an AWQ start, adapters that learn through the fake
# quantizers, and the best epoch by WhoWhatBench similarity.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 3.0e-4
runtime:
  dtype: auto
data:
  source: self
  config: null
  split: train
  column: text
  samples: 128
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
  mode: int4_asym
  group_size: 64
  size_mb: null
  embedding_bits: 8
  keep_8bit: []
  init: awq
  lora_rank: 64
  calibration_samples: 32
finetune:
  objective: distill
  trainable: adapters
  absorb: quantizer
  epochs: 2
  skip_calibrated: false
  batch_size: 8
  microbatch_size: 4
  frozen_share: 0.0
  scale_lr: 1.0e-3
  schedule: linear
  gradient_checkpointing: false
  select_by: similarity
wwb:
  max_new_tokens: 48
export:
  device: cpu
