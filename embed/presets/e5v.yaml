# E5-V's recipe at full size, for a GPU: LLaVA with Phi-3, on 275,000 triplets from NLI.
model: xtuner/llava-phi-3-mini-hf
data:
  source: sentence-transformers/all-nli
  config: triplet
  samples: 275000
  seqlen: 32
  validation_samples: 1536
prompts:
  text: "<|user|>\n<text>\nSummary above sentence in one word: <|end|>\n<|assistant|>\n"
  image: "<|user|>\n<image>\nSummary above image in one word: <|end|>\n<|assistant|>\n"
  composed: "<|user|>\n<image> change the style of this <subject> to <text>\nDescribe the modified <subject> in one word based on its style: <|end|>\n<|assistant|>\n"
  chat: false
lora: {rank: 64, dropout: 0.05}
finetune:
  batch_size: 768
  microbatch_size: 192
  gradient_checkpointing: true
evaluate:
  every_steps: 50
  interim_samples: 256
  batch_size: 128
