"""Each module here is a benchmark that runs as `python -m tools.bench.NAME`."""
