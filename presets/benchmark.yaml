# The fixed protocol for comparing methods: WikiText-2, 256 × 128 tokens, 32 steps of 1,024 tokens.
# `-S data.source=FILE` points it at a local copy of the text.
data:
  mix: 0
  source: Salesforce/wikitext
  config: wikitext-2-raw-v1
  samples: 256
  seqlen: 128
compress:
  calibration_samples: 256
finetune:
  epochs: 1
  skip_calibrated: false
gates:
  preset: benchmark  # It calibrates on one kind of text, and is judged on that kind.
