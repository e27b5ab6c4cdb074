"""Tries real chat templates with our renderer and parsers. Start at __main__.py."""
