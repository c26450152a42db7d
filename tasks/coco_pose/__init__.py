"""COCO 2017 keypoints under noise and occlusion."""
