"""These modules turn logits into the tokens and text of a request."""
