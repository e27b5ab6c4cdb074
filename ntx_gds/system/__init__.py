"""The machine: probes, diagnosis and driver changes."""
