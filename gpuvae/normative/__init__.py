"""Normative models: voxelwise deviations from a reference group, adjusted for covariates."""
