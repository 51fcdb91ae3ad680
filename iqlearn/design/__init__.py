"""A DataFrame and formulas become checked arrays, once."""
