# SpinQuant's recipe on a GPU: rotations learned by cross-entropy in 100 steps of 8 × 2,048 tokens
# of WikiText-2, for 8-bit activations and KV cache, and then GPTQ with no tuning.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
lr: 1.0e-4
data:
  mix: 0
  source: Salesforce/wikitext
  config: wikitext-2-raw-v1
  samples: 800
  seqlen: 2048
  validation_samples: 32
rotate:
  method: learned
  activation_bits: 8
  kv_bits: 8
  steps: 100
compress:
  calibration_samples: 128
finetune:
  objective: sft
  epochs: 0
  batch_size: 32
  scale_lr: 1.0e-4
