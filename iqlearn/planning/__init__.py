"""Sample size and power for a SMART."""
