"""Cross-validated scores, confidence intervals, permutation tests and voxelwise statistics."""
