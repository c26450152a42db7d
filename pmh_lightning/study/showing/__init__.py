"""Shows a study in the terminal and in its report."""
