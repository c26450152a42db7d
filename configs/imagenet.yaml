# Fine-tuning a pretrained ViT-B/16 on 100 classes of ImageNet, under noise
# data: ImageNet, ILSVRC 2012 (150 GB; bring your own copy)
seed_everything: 0
model:
  class_path: pmh_tasks.imagenet.model.PretrainedViT
data:
  class_path: pmh_tasks.imagenet.data.ImageNetData
  init_args:
    num_workers: 4
    classes: 100 # with both of these null, the whole data set
    train_per_class: 500
pmh:
  nuisance:
    class_path: pmh_tasks.vision.shifts.pixel_noise
monitor:
  nuisance:
    class_path: pmh_tasks.vision.shifts.pixel_noise
study:
  score: test/accuracy
trainer:
  max_epochs: 24
