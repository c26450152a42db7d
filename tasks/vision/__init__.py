"""What the tasks that stream photographs from disk share."""
