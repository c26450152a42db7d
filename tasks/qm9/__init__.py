"""QM9: a property of small molecules, under noise on the positions of their atoms."""
