"""What PMH costs, as ratios to a plain step measured in the same run: ``python -m benchmarks``."""
