"""What a batch holds, and how a model is called on it."""
