"""Benchmarks ntx-gds beside llama.cpp, on the same synthetic models and the same memory.

A scenario is a model and a memory budget. It has several runs, each of which is one process of
either program. llama.cpp is called the peer, and its runs are "theirs".
"""
