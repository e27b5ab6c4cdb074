"""These modules measure a model's speed and quality."""
