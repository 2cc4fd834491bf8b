"""Pure tensor maths. Shapes: B clips, T frames, D features, C components, R rank, K classes."""
