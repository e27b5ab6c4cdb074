"""A backend provides device memory, transfers and ops, on the CPU or on CUDA."""
