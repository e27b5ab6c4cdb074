"""These blocks give the residual several streams, which are known as hyper-connections."""
