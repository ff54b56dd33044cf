"""Adapters between torchdag and what its users already have."""
