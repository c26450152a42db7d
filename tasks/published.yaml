# What the papers report, for `pmh audit` and `pmh reproduce`.
#
# A claim is a figure (`arm`, `published`, `tolerance`) or an ordering (`falling`: arms, from the highest value down), of
# a `metric` in study.json. `differs` says why our task cannot settle it. `data` is the task's folder, `train_rows` the
# fewest that its whole data set gives, and `baselines` the further arms that its claims need. A task with `folds`
# is run on all of them.
format: 1
sources:
  paper: V. Rajput, "Supervised Learning Has a Necessary Geometric Blind Spot" (arXiv 2604.21395)
  rerun: The authors' seeded rerun, replication_seeded/RESULTS.md in github.com/vishalstark512/PMH
  matching: V. Rajput, "The Matching Principle" (arXiv 2605.22800)
tasks:
  cifar10:
    data: cifar10
    train_rows: 45000
    baselines:
      vat: {class_path: VAT, init_args: {radius: 2.0}}
    claims:
    - {measure: accuracy at σ = 0.1, metric: shifted/noise_0.1, arm: matched, published: {paper: 0.8136, rerun: 0.8038}, tolerance: 0.025}
    - {measure: accuracy at σ = 0.1, metric: shifted/noise_0.1, arm: erm, published: {paper: 0.4039, rerun: 0.4004}, tolerance: 0.025, differs: their ERM has no crops or flips}
    - {measure: clean accuracy, metric: clean, arm: matched, published: {rerun: 0.9343}, tolerance: 0.025}
    - {measure: accuracy at σ = 0.1, metric: shifted/noise_0.1, falling: [matched, vat, erm], source: rerun}
    - {measure: layout TDI, metric: layout_tdi, falling: [erm, vat, matched], source: paper, differs: their code has no layout TDI for this network}
  proteins:
    data: proteins
    train_rows: 880
    folds: 10
    baselines:
      vat: {class_path: VAT, init_args: {radius: 0.1}}
    claims:
    - {measure: accuracy at σ = 0.1, metric: shifted/noise_0.1, arm: matched, published: {paper: 0.7804, rerun: 0.7786}, tolerance: 0.025}
    - {measure: accuracy at σ = 0.1, metric: shifted/noise_0.1, falling: [matched, erm], source: rerun}
    - {measure: drift, metric: drift, falling: [erm, matched], source: rerun}
    - &tdi {measure: layout TDI, metric: layout_tdi, falling: [erm, vat, matched], source: paper}
  qm9:
    data: qm9
    train_rows: 100000
    claims:
    - {measure: MAE, metric: clean, arm: matched, published: {paper: 23.62, rerun: 22.02}, tolerance: 2.0, differs: theirs joins many properties in mixed units}
    - {measure: clean MAE, metric: clean, falling: [erm, matched], source: rerun}
  cifar10_vit:
    data: cifar10
    train_rows: 45000
    baselines:
      vat: {class_path: VAT, init_args: {radius: 3.0}}
      pgd:  # 4/255
        class_path: AdversarialTraining
        init_args:
          attack: {radius: 0.01569, mean: [0.4914, 0.4822, 0.4465], std: [0.2470, 0.2435, 0.2616], clamp: [0, 1]}
    claims:
    - {measure: layout TDI, metric: layout_tdi, arm: matched, published: {paper: 0.839, rerun: 0.904}, tolerance: 0.09}
    - {measure: layout TDI, metric: layout_tdi, arm: erm, published: {paper: 1.074, rerun: 1.093}, tolerance: 0.11, differs: &crops their plain arm has no crops or flips}
    - {measure: layout TDI, metric: layout_tdi, arm: vat, published: {paper: 1.281, rerun: 1.276}, tolerance: 0.13}
    - {measure: layout TDI, metric: layout_tdi, arm: pgd, published: {rerun: 1.336}, tolerance: 0.13}
    - {measure: Jacobian norm, metric: output_jacobian_norm, arm: matched, published: {paper: 10.73, rerun: 8.08}, tolerance: 1.0}
    - {measure: Jacobian norm, metric: output_jacobian_norm, falling: [erm, matched, vat, pgd], source: rerun, differs: *crops}
    - {measure: layout TDI, metric: layout_tdi, falling: [pgd, erm], source: rerun, differs: *crops}
    - {measure: layout TDI, metric: layout_tdi, falling: [augment, matched], source: rerun}
    - {<<: *tdi, differs: *crops}
  coco_pose:
    data: coco
    train_rows: 100000
    claims:
    - {measure: PCK@0.05, metric: clean, arm: matched, published: {paper: 0.3436, rerun: 0.3969}, tolerance: 0.025, differs: they regress coordinates and measure PCK in units of the crop}
    - {measure: drift, metric: drift, falling: [erm, matched], source: rerun}
  market1501:
    data: market1501
    train_rows: 10000
    baselines:
      vat: {class_path: VAT, init_args: {radius: 2.0}}
    claims:
    - {measure: mean rank-1 over shifts, metric: shifted, arm: matched, published: {paper: 0.5889, rerun: 0.6374}, tolerance: 0.025, differs: &jitter their PMH arm trains with colour jitter and their plain arm without}
    - {measure: mean rank-1 over shifts, metric: shifted, falling: [matched, erm], source: rerun, differs: *jitter}
    - {<<: *tdi, differs: *jitter}
  chestxray:
    data: chestxray
    train_rows: 70000
    claims:
    - {measure: score under the worst shift, metric: shifted, arm: matched, published: {paper: 0.742, rerun: 0.825}, tolerance: 0.025, differs: theirs is an accuracy and may be of another data set}
    - {measure: score under the worst shift, metric: shifted, falling: [matched, erm], source: rerun}
  chestxray_pneumonia:
    data: pneumonia
    train_rows: 4600
    claims:
    - {measure: accuracy under the worst shift, metric: shifted, arm: matched, published: {paper: 0.742, rerun: 0.825}, tolerance: 0.025}
    - {measure: accuracy under the worst shift, metric: shifted, falling: [matched, erm], source: rerun}
  sst2:
    data: sst2
    train_rows: 64000
    baselines:
      vat: {class_path: VAT, init_args: {radius: 1.0}}
    claims:
    - {measure: clean accuracy, metric: clean, arm: erm, published: {rerun: 0.9312}, tolerance: 0.025}
    - {measure: clean accuracy, metric: clean, arm: matched, published: {rerun: 0.9243}, tolerance: 0.025}
    - {measure: layout TDI, metric: layout_tdi, arm: erm, published: {paper: 0.496, rerun: 0.496}, tolerance: 0.05}
    - {measure: layout TDI, metric: layout_tdi, arm: matched, published: {paper: 0.354, rerun: 0.354}, tolerance: 0.035}
    - *tdi
  imagenet:
    data: imagenet
    train_rows: 45000
    baselines:
      vat: {class_path: VAT, init_args: {radius: 2.0}}
    claims:
    - {measure: layout TDI, metric: layout_tdi, arm: matched, published: {paper: 0.900, rerun: 0.936}, tolerance: 0.09}
    - *tdi
  office:
    data: office
    has_recipe: false
    train_rows: 670
    claims:
    - {measure: accuracy on the target, metric: shifted, falling: [coral, matched], source: matching, differs: theirs is Office-31 with ResNet features and linear CORAL}
