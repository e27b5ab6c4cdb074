"""These modules batch requests into passes, and run the one engine loop."""
