"""Find scans, join them to the participants table, parse its variables and build folds."""
