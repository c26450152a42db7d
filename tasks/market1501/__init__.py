"""Market-1501 re-identification with shifted queries."""
