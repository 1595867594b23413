"""The Pallas Mosaic GPU kernels, what they share, and the tuning tables."""
