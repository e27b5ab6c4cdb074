"""These modules call the C library that is built from kernels/cpu.

The build imports this package before any dependency is installed, so this file imports nothing.
"""
