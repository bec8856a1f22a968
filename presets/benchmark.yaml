# The fixed protocol for comparing methods: WikiText-2, 256 × 128 tokens, 32 steps of 1,024 tokens.
# `-S data.source=FILE` points it at a local copy of the text.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 2.0e-4
runtime:
  dtype: auto
data:
  source: Salesforce/wikitext
  config: wikitext-2-raw-v1
  split: train
  column: text
  samples: 256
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
  init: gptq
  lora_rank: 64
  calibration_samples: 256
finetune:
  objective: distill
  trainable: adapters
  absorb: auto
  epochs: 1
  skip_calibrated: false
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
  device: cpu
