"""This package holds the adapters for the routes that only llama-server has."""
