"""This package is the `chat` command, which talks with a model in the terminal."""
