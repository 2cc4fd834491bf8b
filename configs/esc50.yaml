# The defaults of recipes/esc50.py.
systems: [svm-gaussian, multistream]
paper: huang.yaml
# No thresholds are needed, and one held-out fold of 320 clips is enough to choose C and gamma.
svm: {folds_tried: 1, costs: [1.0, 10.0], gammas: [0.3, 1.0]}
