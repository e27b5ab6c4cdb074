"""Architectures build their layers from these attention and feed-forward blocks."""
