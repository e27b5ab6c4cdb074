"""These modules implement the ops as kernel launches."""
