"""These modules describe, constrain and parse tool calls."""
