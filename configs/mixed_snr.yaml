# The defaults of recipes/mixed_snr.py. With no sounds named, it uses the built-in synthetic bank.
systems: [hmm, svm-linear, svm-gaussian, mfom, mfom-end-to-end, multistream]
snrs: [10, 5, 0]
segments: 1374
paper: huang.yaml
