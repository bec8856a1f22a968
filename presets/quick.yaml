# A first, rough result: a small calibration, with no tuning, answers or timing.
data: {samples: 4, validation_samples: 2, test_samples: 8, seqlen: 64, prose_share: 0.0}
compress: {calibration_samples: 64}
finetune: {epochs: 0}
wwb: {samples: 0}
speed: {enabled: false}
