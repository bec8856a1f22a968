# The sizes of NNCF's reference recipe, for one GPU. The rates are not tuned for it.
model: HuggingFaceTB/SmolLM-1.7B-Instruct
lr: 1.0e-4
runtime:
  dtype: bf16
data:
  source: Salesforce/wikitext
  config: wikitext-2-raw-v1
  split: train
  column: text
  samples: 1024
  seqlen: 1024
  validation_samples: 32
  test_samples: 32
teacher:
  model: null
rotate:
  method: none
  weight_bits: 4
  activation_bits: 16
  kv_bits: 16
  steps: 100
  batch_size: 8
  microbatch_size: 2
  gradient_checkpointing: false
compress:
  mode: int4_asym
  group_size: 64
  size_mb: null
  embedding_bits: 8
  keep_8bit: []
  init: gptq
  lora_rank: 256
  calibration_samples: 128
finetune:
  objective: distill
  trainable: adapters
  absorb: auto
  epochs: 10
  skip_calibrated: false
  batch_size: 32
  microbatch_size: 2
  frozen_share: 0.5
  scale_lr: 1.0e-4
  schedule: linear
  gradient_checkpointing: false
  select_by: similarity
wwb:
  max_new_tokens: 128
export:
  device: cpu
