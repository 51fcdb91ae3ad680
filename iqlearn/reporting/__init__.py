"""Tables and plots, drawn from numbers that the results hand over."""
