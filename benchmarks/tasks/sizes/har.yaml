# The full recipe.
seeds: 3
arms: [erm, augment, matched]
