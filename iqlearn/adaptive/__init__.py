"""Online debiasing of least squares and the LASSO, for adaptively collected data."""
