"""Writes the synthetic models and runs each benchmark scenario beside llama.cpp, on the same memory.

The scenarios on disk cap both programs' RAM with a cgroup, which needs root.
"""
