"""Ops and transfers, on the CPU or on CUDA."""
