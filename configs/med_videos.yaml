# The defaults of recipes/med_videos.py. With no corpus named, one is simulated.
systems: [gmm-ubm, forest, ivector-plda, fusion, multistream]
paper: elizalde.yaml
multistream:
  model: {task: multi-label}
  training:
    loss: ivtorch.losses.DetectionCost
    # Videos are long, so an epoch has fewer of them. Each has its own noise already.
    background: false
    tuning: {epochs: 4, epoch_clips: 128, batch_size: 16}
