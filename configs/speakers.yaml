# The defaults of recipes/speakers.py. Name the data set with --data.
# Every setting was chosen with `--held_out true`, on training speakers alone.
systems: [gmm-ubm, ivector-cosine, ivector-plda, multistream]
paper:
  model:
    streams:
      - feature_args: {bands: 40, cepstra: 30, deltas: 1, floor_db: -60}
        components: 32
        rank: 100
    window: null
  training:
    em: {clips: null}
ivector_plda: {shrinkage: 0.05}
multistream: voices.yaml
gmm:
  model:
    streams:
      - feature_args: {bands: 40, cepstra: 30, deltas: 1, floor_db: -60}
        components: 128
        rank: 1
    window: null
  training:
    em: {clips: null, matrix_iterations: 1}
relevance: 4.0
gmm_top: 50
