"""The halves of a layer, from which architectures are put together."""
