"""These modules format the pieces that the responses of several APIs share."""
