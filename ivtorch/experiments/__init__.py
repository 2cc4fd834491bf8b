"""What only the recipes need: corpora, simulations, baselines and the systems to compare."""
