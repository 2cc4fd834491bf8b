# The defaults of recipes/coughs.py. Name the data set with --data.
systems: [multistream]
paper: huang.yaml
