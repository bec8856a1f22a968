# The shipped values, all of them.
model: HuggingFaceTB/SmolVLM-256M-Instruct
lr: 4.0e-4
seed: 0
runtime:
  device: auto
  dtype: auto
  trust_remote_code: false
data:
  source: data/triplets.csv
  samples: null
  seqlen: 32
  validation_samples: 16
  split_seed: 0
  config: null
  split: train
prompts:
  text: "<text>\nSummary above sentence in one word:"
  image: "<image>\nSummary above image in one word:"
  composed: "<image> change this <subject> to <text>\nDescribe the modified <subject> in one word:"
  chat: true
lora:
  base: nf4
  rank: 16
  alpha: 16
  dropout: 0.0
  target_modules: all-linear
finetune:
  temperature: 0.05
  epochs: 1
  batch_size: 16
  microbatch_size: 48
  warmup: 0.1
  schedule: linear
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_checkpointing: false
  checkpoint_seconds: 300
  processes: auto
  sharding: ddp
evaluate:
  pairs: data/pairs.csv
  triplets: data/test_triplets.csv
  retrieval: data/retrieval.jsonl
  fashioniq_split: val
  centre: false
  every_steps: 25
  interim_samples: 32
  batch_size: 32
export:
  weights: int8
  group_size: 64
wandb:
  project: null
  entity: null
  offline: false
