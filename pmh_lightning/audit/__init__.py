"""Finished studies beside the published figures and orderings."""
