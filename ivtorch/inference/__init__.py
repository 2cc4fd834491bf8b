"""Using a trained detector: its folder, tracks, events, tags and evaluation."""
