"""What a forward reads and writes, and whether any of that has changed."""
