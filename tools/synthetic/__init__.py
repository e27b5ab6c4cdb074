"""Writes GGUF files of random weights, for benchmarks and for the tests' tiny models."""
