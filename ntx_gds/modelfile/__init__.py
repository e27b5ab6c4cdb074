"""These modules read and write GGUF headers."""
