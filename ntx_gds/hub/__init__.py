"""These modules find, download and cache models."""
