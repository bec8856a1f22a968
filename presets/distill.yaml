# Plain distillation on GPUs: a bigger model teaches every weight of a float one, on OpenOrca.
model: HuggingFaceTB/SmolLM2-360M-Instruct
lr: 1.0e-5
runtime:
  dtype: auto
data:
  source: Open-Orca/OpenOrca
  config: null
  split: train
  column: text
  samples: 25600
  seqlen: 1024
  validation_samples: 1700
  test_samples: 64
teacher:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
rotate:
  method: none
  weight_bits: 4
  activation_bits: 16
  kv_bits: 16
  steps: 100
  batch_size: 8
  microbatch_size: 4
  gradient_checkpointing: false
compress:
  mode: none
  group_size: 64
  size_mb: null
  embedding_bits: 8
  keep_8bit: []
  init: gptq
  lora_rank: 64
  calibration_samples: 128
finetune:
  objective: distill
  trainable: full
  absorb: auto
  epochs: 1
  skip_calibrated: false
  batch_size: 64
  microbatch_size: 4
  frozen_share: auto
  scale_lr: 2.0e-4
  schedule: cosine
  gradient_checkpointing: false
  select_by: loss
wwb:
  max_new_tokens: 128
export:
  device: cpu
