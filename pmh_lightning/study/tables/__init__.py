"""Arms for tables that need no Trainer. Each ends in a frozen model that predicts row by row."""
