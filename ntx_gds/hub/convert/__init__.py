"""These modules convert a transformers checkpoint to GGUF."""
