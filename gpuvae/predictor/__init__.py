"""A run's fitted models, in a self-contained form that has no participant-level data."""
