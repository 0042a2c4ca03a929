"""Feature extractors, which compute one feature vector per scan from one view's latents."""
