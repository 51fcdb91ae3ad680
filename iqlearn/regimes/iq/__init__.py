"""Interactive Q-learning, for means, thresholds and quantiles."""
