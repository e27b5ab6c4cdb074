"""The CUDA backend launches the kernels of kernels/, which NVRTC compiles at their first use."""
