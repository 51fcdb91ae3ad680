"""A SMART's primary analyses: its patients, main effects and embedded regimes."""
