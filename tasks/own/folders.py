from pmh_lightning.domains.images.data import FolderData

__all__ = ["FolderData"]
