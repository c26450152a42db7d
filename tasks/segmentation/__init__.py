"""Street scenes from the game GTA5 to Cityscapes, and blood cells from one laboratory to another."""
