# Huang et al.'s i-vector system: 39 MFCCs, 128 Gaussians, rank 64, whole clips, linear MFoM.
# The tuning goes beyond the paper; with `epochs: 0` the extractor stays as EM fitted it.
model:
  sample_rate: 16000
  streams:
    - features: ivtorch.features.MFCC
      feature_args: {frame: 0.025, hop: 0.01, bands: 40, cepstra: 13, deltas: 2, subtract_mean: true}
      components: 128
      rank: 64
  occupancy: false
  window: null
training:
  cross_entropy: 0.0
  warm_steps: 150
  loss_steps: 150
  l2: [0.003, 0.03, 0.3]
  background: false
  em: {ubm_iterations: 12, matrix_iterations: 6, ubm_frames: null, clips: null}
  tuning:
    epochs: 20
    batch_size: 64
    patience: 8
    augmentation: {shift: false, speed: 0.0, gain_db: 0.0, sums: 0.0}
