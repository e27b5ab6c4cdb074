"""Each module here has the recipes of one family of models, in a dict called MODELS."""
