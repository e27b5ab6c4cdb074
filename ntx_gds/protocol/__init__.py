"""The meaning of OpenAI's completion requests, apart from how they travel."""
