"""Handwritten digits under a low-rank illumination shift."""
