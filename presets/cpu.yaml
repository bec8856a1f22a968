# The shipped values: a small chat model, tuned on its own answers on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 2.0e-4
seed: 0
runtime:
  device: auto
  dtype: auto
  trust_remote_code: false
data:
  source: self
  samples: 112
  seqlen: 128
  validation_samples: 16
  test_samples: 32
  split_seed: 0
  config: null
  split: train
  format: auto
  column: text
  prompts: data/train_prompts.txt
  prose_share: 0.25
  temperature: 0.8
  batch_size: 64
chat:
  options: {}
  date: '2026-01-01'
teacher:
  model: null
  batch_size: 8
  sharding: auto
rotate:
  method: none
  weight_bits: 4
  activation_bits: 16
  kv_bits: 16
  steps: 64
  lr: 1.0e-3
  batch_size: 8
  microbatch_size: 4
  gradient_checkpointing: false
  checkpoint_seconds: 300
compress:
  mode: int4_asym
  group_size: 64
  size_mb: null
  embedding_bits: 8
  keep_8bit: []
  fused_alike: false
  init: gptq
  lora_rank: 64
  calibration_samples: 104
  device: auto
finetune:
  objective: distill
  temperature: 1.0
  ce_weight: 0.0
  trainable: adapters
  absorb: auto
  epochs: 1
  skip_calibrated: true
  batch_size: 8
  microbatch_size: 4
  frozen_share: auto
  scale_lr: 2.0e-4
  warmup: 0.1
  schedule: linear
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_checkpointing: false
  checkpoint_seconds: 300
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
export:
  device: cpu
  formats: []
  max_token_mismatch: 0.05
evaluate:
  kv_cache_precision: f16
  dynamic_quantization_group_size: 0
gates:
  max_kl: auto
  min_top1: auto
  min_similarity: auto
  max_size_mb: auto
  max_loss_increase: auto
speed:
  enabled: true
  prompt_tokens: 128
  new_tokens: 32
  runs: 3
lm_eval:
  tasks: []
  folder: null
  limit: null
  num_fewshot: null
  chat: false
  batch_size: 4
wandb:
  project: null
  entity: null
  offline: false
