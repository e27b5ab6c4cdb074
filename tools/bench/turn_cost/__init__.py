"""Measures what a turn of a coding agent's conversation costs. Start at __main__.py."""
