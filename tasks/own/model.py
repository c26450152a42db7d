from pmh_lightning.domains.tables.network import TableMLP

__all__ = ["TableMLP"]
