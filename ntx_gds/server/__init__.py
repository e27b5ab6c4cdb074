"""The HTTP server. Only this package needs the extra `serve`."""
