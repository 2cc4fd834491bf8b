# The defaults of recipes/med_videos.py. With no corpus named, one is simulated.
systems: [gmm-ubm, forest, ivector-plda, fusion, multistream]
# The level at which ivector-plda misses about as many held-out training videos as it missed in
# the paper. benchmarks/med_setting.py measures that.
simulation: {setting_db: -10}
paper: elizalde.yaml
multistream:
  # A video holds many sounds and an event has few videos: words, a firm penalty and no tuning.
  # An event is a whole video here, so there is nothing for a tracker to time.
  model: {task: multi-label, words: 768, contrast: 0.75, tracker: null}
  training:
    loss: ivtorch.losses.DetectionCost
    l2: [0.06]
    background: false
    tuning: {epochs: 0}
