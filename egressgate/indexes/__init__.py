"""Finding out which package index the user's own clients use, and what a rule for it needs."""
