"""These modules describe, constrain and parse tool calls. Start at formats.py."""
