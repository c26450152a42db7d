# PGD training and VAT beside PMH on digits. Use: pmh study digits --config benchmarks/digits_baselines.yaml
study:
  baselines:
    vat: {class_path: VAT, init_args: {radius: 0.5}}
    pgd: {class_path: AdversarialTraining, init_args: {attack: {radius: 0.1, clamp: [0, 1]}}}
