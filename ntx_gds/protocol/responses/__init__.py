"""These modules are the adapter for OpenAI's Responses API. Start at endpoints.py."""
