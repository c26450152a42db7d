"""Reduced runs of the built-in tasks on real data."""
