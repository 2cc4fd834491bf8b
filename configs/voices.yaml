# Streams for telling speakers apart: five cepstra, from 8 ms frames to 64 ms, with low floors.
# They keep their means, which suits recordings whose channel does not change with the session.
model:
  sample_rate: 16000
  streams:
    - feature_args: {bands: 40, cepstra: 30, deltas: 1, floor_db: -60}
      components: 32
      rank: 100
    - feature_args: {bands: 40, cepstra: 30, deltas: 1, floor_db: -60}
      components: 32
      rank: 100
      order: 2
      damping: 0.5
    - feature_args: {frame: 0.008, hop: 0.005, bands: 24, cepstra: 20, deltas: 1, floor_db: -60}
      components: 32
      rank: 100
    - feature_args: {frame: 0.032, bands: 80, cepstra: 60, deltas: 0, floor_db: -60}
      components: 16
      rank: 100
    - feature_args: {frame: 0.064, hop: 0.02, bands: 160, cepstra: 120, deltas: 0, floor_db: -60}
      components: 16
      rank: 100
  window: null
training:
  em: {clips: 5000}
