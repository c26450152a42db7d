"""A user's source and deployment. What they share is here, and ``tables`` and ``images`` hold the two kinds."""
