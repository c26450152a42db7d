"""Two tables: their reading and encoding, their network, and the arms that need no Trainer."""
