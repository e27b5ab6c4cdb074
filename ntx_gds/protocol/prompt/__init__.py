"""These modules turn a neutral request into a prompt and its token ids. Start at renderer.py."""
