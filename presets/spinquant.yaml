# SpinQuant's recipe on a GPU: rotations learned by cross-entropy in 100 steps of 8 × 2,048 tokens
# of WikiText-2, for 8-bit activations and KV cache, and then GPTQ with no tuning.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
lr: 1.0e-4
runtime:
  dtype: auto
data:
  source: Salesforce/wikitext
  config: wikitext-2-raw-v1
  split: train
  column: text
  samples: 800
  seqlen: 2048
  validation_samples: 32
  test_samples: 32
teacher:
  model: null
rotate:
  method: learned
  weight_bits: 4
  activation_bits: 8
  kv_bits: 8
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
  calibration_samples: 128
finetune:
  objective: sft
  trainable: adapters
  absorb: auto
  epochs: 0
  skip_calibrated: false
  batch_size: 32
  microbatch_size: 2
  frozen_share: auto
  scale_lr: 1.0e-4
  schedule: linear
  gradient_checkpointing: false
  select_by: loss
wwb:
  max_new_tokens: 128
export:
  device: cpu
