"""These modules turn text into token ids and back."""
