"""Adapters on a frozen image encoder."""
