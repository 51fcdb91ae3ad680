"""A frame and a formula become checked arrays. What is learned on the way is plain data."""
