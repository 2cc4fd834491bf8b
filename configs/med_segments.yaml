# The defaults of recipes/med_segments.py. With no manifest named, the segments are simulated.
systems: [hmm, svm-linear, svm-gaussian, mfom, mfom-end-to-end, multistream]
paper: huang.yaml
# In place of speech, human voice, human-made sound, machine sound, music and animal sound.
classes: [speech, bird, applause, saw, music, dog]
# Only the labels of whole segments are scored, so no tracker is trained.
multistream: {model: {tracker: null}}
