"""Encoding and decoding of scans, features of their latents, and baseline encoders."""
