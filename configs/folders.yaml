# Your own classification problem, from two folders of images
# data: pmh study SOURCE_FOLDER DEPLOYMENT_FOLDER --backbone resnet18
seed_everything: 0
model:
  class_path: pmh_lightning.domains.images.network.ImageClassifier
data:
  class_path: pmh_lightning.domains.images.data.FolderData
pmh:
  unlabelled: target_set
study:
  agreement: true
trainer:
  max_epochs: 10
