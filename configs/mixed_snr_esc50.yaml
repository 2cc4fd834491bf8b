# Real audio with no preparation. ESC-50 is downloaded once; `--esc50.folder DIR` names a local copy.
# It has no music or speech, so church bells and laughing stand in for them.
esc50:
  events: [clapping, chirping_birds, dog, church_bells, chainsaw, laughing]
  noises: [train, engine, airplane, helicopter, rain, wind, sea_waves, washing_machine]
