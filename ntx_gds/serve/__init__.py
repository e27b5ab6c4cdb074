"""Requests in the formats of OpenAI's API: their meaning, the HTTP server and batch jobs."""
