# Chat tuning on one GPU: Daring-Anteater, with the loss on the assistant's tokens.
# The rates are not tuned for it.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
data:
  source: nvidia/Daring-Anteater
  samples: 8192
  seqlen: 4096
  validation_samples: 128
  test_samples: 64
compress:
  calibration_samples: 64
finetune:
  objective: sft
  epochs: 1
  batch_size: 32
