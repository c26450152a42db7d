"""Real shifts, taken the user's way: study, export, predict."""
