"""Guessing tokens ahead, so that one pass over the weights yields several. Guesses change speed, never the text."""
