"""Architectures, written against leased weights and backend ops."""
