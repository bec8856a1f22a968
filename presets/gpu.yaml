# The sizes of NNCF's reference recipe, for one GPU. The rates are not tuned for it.
model: HuggingFaceTB/SmolLM-1.7B-Instruct
lr: 1.0e-4
runtime:
  dtype: bf16
data:
  mix: 0
  source: Salesforce/wikitext
  config: wikitext-2-raw-v1
  samples: 1024
  seqlen: 1024
  validation_samples: 32
rotate:
  steps: 100
compress:
  lora_rank: 256
  calibration_samples: 128
finetune:
  epochs: 10
  skip_calibrated: false
  batch_size: 32
  frozen_share: 0.5
  scale_lr: 1.0e-4
  select_by: similarity
wwb:
  max_new_tokens: 128
