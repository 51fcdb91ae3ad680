"""Simulated datasets. README.md is their codebook; iqlearn.load_dataset reads them."""
