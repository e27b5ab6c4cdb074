"""These modules cache the experts of a MoE in VRAM and RAM, and fetch the misses."""
