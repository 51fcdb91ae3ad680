"""Each estimator, written once as a function of a stack of row-weight vectors."""
