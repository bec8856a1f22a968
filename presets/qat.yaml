# NNCF's own recipe: an AWQ start, learning through the quantizers, and selection by similarity.
lr: 3.0e-4
data:
  samples: 128
  seqlen: 128
  mix: 0
compress:
  init: awq
  calibration_samples: 32
finetune:
  absorb: quantizer
  epochs: 2
  skip_calibrated: false
  frozen_share: 0.0
  scale_lr: 1.0e-3
  select_by: similarity
gates:
  preset: qat  # looser limits, since this recipe is far less faithful than the default
