# Chat tuning on one GPU: Daring-Anteater, with the loss on the assistant's tokens.
# The rates are not tuned for it.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
lr: 2.0e-4
runtime:
  dtype: auto
data:
  source: nvidia/Daring-Anteater
  config: null
  split: train
  column: text
  samples: 8192
  seqlen: 4096
  validation_samples: 128
  test_samples: 64
teacher:
  model: null
rotate:
  method: none
  weight_bits: 4
  activation_bits: 16
  kv_bits: 16
  steps: 100
  batch_size: 8
  microbatch_size: 1
  gradient_checkpointing: true
compress:
  mode: int4_asym
  group_size: 64
  size_mb: null
  embedding_bits: 8
  keep_8bit: []
  init: gptq
  lora_rank: 64
  calibration_samples: 64
finetune:
  objective: sft
  trainable: adapters
  absorb: auto
  epochs: 1
  skip_calibrated: false
  batch_size: 32
  microbatch_size: 2
  frozen_share: auto
  scale_lr: 2.0e-4
  schedule: linear
  gradient_checkpointing: true
  select_by: loss
wwb:
  max_new_tokens: 128
export:
  device: cpu
