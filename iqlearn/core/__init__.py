"""Steps, row weights, the sandwich, the bootstrap and estimates. It names no method."""
