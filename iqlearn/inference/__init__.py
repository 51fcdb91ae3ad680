"""Standard errors and intervals for the estimators."""
