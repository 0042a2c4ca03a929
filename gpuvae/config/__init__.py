"""The recipe, which holds every setting, and its validation."""
