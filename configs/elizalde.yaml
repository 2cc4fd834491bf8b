# Elizalde et al.'s i-vector system: 60 warped MFCCs, 256 Gaussians, rank 400, WCCN and PLDA.
# `ivtorch train` lets MFoM tune the PLDA; the recipe's `ivector-plda` keeps the closed form.
model:
  sample_rate: 16000
  streams:
    - features: ivtorch.features.MFCC
      feature_args: {bands: 30, cepstra: 20, deltas: 2, drop_repeats: true, warp: 3.0}
      components: 256
      rank: 400
  occupancy: false
  window: null
  backend: ivtorch.backends.PLDA
training:
  warm_steps: 100
  background: false
  em: {ubm_iterations: 12, matrix_iterations: 5, ubm_frames: 2000000, clips: null}
  tuning: {epochs: 0}
