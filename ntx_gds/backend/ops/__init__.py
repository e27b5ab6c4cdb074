"""These interfaces declare the ops that every backend implements."""
