# The full recipe, with one seed on each of the ten folds.
arms: [erm, augment, matched]
study:
  folds: 10
