from pmh_lightning.domains.tables.data import TableData

__all__ = ["TableData"]
