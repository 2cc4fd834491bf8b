# The defaults of recipes/soundscapes.py. ESC-50 is downloaded once; `--esc50.folder DIR` names a
# local copy. It has no music or speech, so church bells and laughing stand in for them.
systems: [multistream]
paper: huang.yaml
esc50:
  events: [clapping, chirping_birds, dog, church_bells, chainsaw, laughing]
  noises: [train, engine, airplane]
  ambiences: [rain, thunderstorm, wind, sea_waves, pouring_water, toilet_flush, crackling_fire,
              helicopter, washing_machine, vacuum_cleaner, keyboard_typing, clock_tick]
  # The defaults were chosen with ambiences of folds 1 and 2 in view.
  ambience_folds: [3, 4, 5]
