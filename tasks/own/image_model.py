from pmh_lightning.domains.images.network import ImageClassifier

__all__ = ["ImageClassifier"]
