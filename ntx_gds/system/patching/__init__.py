"""Applies and reverts the recipes in patches/. `actions` and `status` are the entry points."""
