"""These modules read the experts that kernels ask for from disk, while a pass runs."""
