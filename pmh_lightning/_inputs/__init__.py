"""From a user's tables and images to a model's inputs, by the same code in a study and in production."""
