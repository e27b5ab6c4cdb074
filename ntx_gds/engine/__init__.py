"""Sequences, pages, passes and sampling."""
