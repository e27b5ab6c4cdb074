"""These modules render chat templates, and separate reasoning from answers."""
