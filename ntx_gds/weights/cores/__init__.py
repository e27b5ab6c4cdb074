"""These modules decide which of the weights in RAM the CPU's cores compute on."""
