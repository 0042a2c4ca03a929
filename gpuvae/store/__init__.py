"""Resample, mask and clean NIfTI scans, and store them as memory-mapped matrices."""
