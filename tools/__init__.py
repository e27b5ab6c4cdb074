"""Scripts for setting up, checking and benchmarking the project. They are not in the wheel."""
