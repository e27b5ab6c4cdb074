"""These modules are the adapter for Anthropic's Messages API. Start at endpoints.py."""
