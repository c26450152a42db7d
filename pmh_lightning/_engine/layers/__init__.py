"""What is particular to each special kind of layer."""
