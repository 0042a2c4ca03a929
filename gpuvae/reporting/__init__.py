"""Figures and HTML reports of runs, predictions and deviations."""
