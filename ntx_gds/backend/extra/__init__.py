"""Arithmetic that only some models need. Each `cpu_` module specifies its namesake."""
