"""PROTEINS: enzymes or not, under feature noise and dropped edges."""
