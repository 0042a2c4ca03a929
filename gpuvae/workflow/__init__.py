"""The public commands that combine several pipeline stages."""
