"""The CPU backend. Its NumPy ops specify all kernels, and native.py replaces their slow steps."""
