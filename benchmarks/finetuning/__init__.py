"""Networks that are trained on a source, with an unlabelled sample of a real deployment."""
