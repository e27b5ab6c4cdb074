"""These modules place weights in VRAM, in RAM or on disk, and stream them to the device."""
