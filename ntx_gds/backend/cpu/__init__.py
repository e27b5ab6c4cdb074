"""The NumPy backend is the specification that the kernels are tested against."""
