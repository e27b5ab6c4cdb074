"""These modules read and check the bodies of requests, for every adapter. Start at fields.py."""
