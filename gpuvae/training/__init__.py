"""VAE training: the optimiser step, the training loop, checkpoints and saved models."""
