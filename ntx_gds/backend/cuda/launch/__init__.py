"""These modules choose each kernel's launch configuration from the card's limits."""
