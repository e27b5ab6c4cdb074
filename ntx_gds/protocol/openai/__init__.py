"""These modules parse OpenAI's requests and build their responses."""
