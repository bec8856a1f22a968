# As the first release shipped it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 3.0e-4
seed: 0

runtime:
  device: auto
  dtype: auto

data:
  source: self
  samples: 128
  seqlen: 128
  validation_samples: 16
  test_samples: 32
  split_seed: 0
  config: null
  split: train
  column: text
  prompts: data/train_prompts.txt
  temperature: 0.8
  batch_size: 64

teacher:
  model: null
  batch_size: 8

rotate:
  method: none

compress:
  mode: int4_asym
  group_size: 64
  init: awq
  lora_rank: 64
  calibration_samples: 64

finetune:
  objective: distill
  trainable: adapters
  epochs: 1
  batch_size: 4
  microbatch_size: 4
  scale_lr: 1.0e-3
  warmup: 0.1
  schedule: linear
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_checkpointing: false
  select_by: loss
  processes: auto
  sharding: ddp

selection:
  prompts: data/selection_prompts.txt
  samples: 64
  max_new_tokens: 64
  batch_size: 32
  similarity_model: sentence-transformers/all-mpnet-base-v2

wwb:
  prompts: data/eval_prompts.txt
  samples: 100
  max_new_tokens: 48
  batch_size: 50
  similarity_model: sentence-transformers/all-mpnet-base-v2
  engine: builtin

evaluate:
  kv_cache_precision: f16
  dynamic_quantization_group_size: 0
