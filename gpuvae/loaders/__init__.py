"""Datasets, samplers and loaders that deliver a store's rows to the device in batches."""
