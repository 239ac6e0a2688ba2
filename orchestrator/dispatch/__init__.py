"""What happens on each call: pick the executable that fits, and run it."""
