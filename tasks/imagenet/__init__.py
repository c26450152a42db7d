"""A pretrained ViT-B/16 on ImageNet under Gaussian noise."""
