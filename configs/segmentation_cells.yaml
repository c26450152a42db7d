# White blood cells' nuclei and cytoplasm with ResNet-18, from one laboratory to another
# data: the white blood cells of Zheng et al. (40 MB; bring your own copy)
seed_everything: 0
model:
  class_path: pmh_tasks.segmentation.model.Segmenter
  init_args:
    network: resnet18.a1_in1k
    pyramid_width: 32
    classes: [background, cytoplasm, nucleus]
    rare_classes: [cytoplasm, nucleus]
    learning_rate: 2.0e-3
data:
  class_path: pmh_tasks.segmentation.cells.BloodCellsData
pmh:
  unlabelled: target_set
study:
  score: test/miou
trainer:
  max_epochs: 30
