"""These modules define the model architectures, in terms of leased weights and backend ops."""
