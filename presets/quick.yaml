# A first, rough result: a small calibration, with no tuning, answers or timing.
data:
  samples: 4
  seqlen: 64
  validation_samples: 2
  test_samples: 8
compress:
  calibration_samples: 48
finetune:
  epochs: 0
wwb:
  samples: 0
speed:
  enabled: false
