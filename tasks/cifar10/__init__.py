"""CIFAR-10 under Gaussian noise."""
