# Plain distillation on GPUs: a bigger model teaches every weight of a float one, on OpenOrca.
model: HuggingFaceTB/SmolLM2-360M-Instruct
lr: 1.0e-5
data:
  source: Open-Orca/OpenOrca
  samples: 25600
  seqlen: 1024
  validation_samples: 1700
  test_samples: 64
teacher:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
compress:
  mode: none
finetune:
  trainable: full
  epochs: 1
  batch_size: 64
  schedule: cosine
