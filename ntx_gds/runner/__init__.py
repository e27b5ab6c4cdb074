"""The model runner owns a loaded model, and runs one forward pass over a batch."""
