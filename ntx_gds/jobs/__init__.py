"""A batch job reads a file of requests, writes a file of results, and resumes after any stop."""
