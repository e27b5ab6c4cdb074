"""These modules set up what development needs, using only the standard library."""
