"""From the user's names and a few trial passes to a frozen plan."""
