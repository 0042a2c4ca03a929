"""The participant and group levels of the BIDS App `gpuvae-bids`."""
