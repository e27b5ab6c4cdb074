"""This package reads a JSON schema as its author meant it, before a grammar is made of it."""
