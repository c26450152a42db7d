"""NIH ChestX-ray14 under changes of acquisition."""
