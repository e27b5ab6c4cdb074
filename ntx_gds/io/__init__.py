"""These modules read ranges of model files into host memory."""
