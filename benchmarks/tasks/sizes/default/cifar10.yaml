# Chosen on the validation images, by `python -m benchmarks.clean_cost`.
pmh: {unit: rows, fraction: 0.0625, weight: 0.25}
