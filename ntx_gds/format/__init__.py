"""Model files and text: GGUF, tokenizers, chat templates, the hub."""
