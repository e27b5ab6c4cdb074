"""These modules keep the paged KV cache, the prefix cache and recurrent states."""
