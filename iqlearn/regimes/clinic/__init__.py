"""A regime as it leaves the analyst: the saved rule, the simple tree and their file."""
