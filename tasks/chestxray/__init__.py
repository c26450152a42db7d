"""Chest X-rays under changes of acquisition."""
