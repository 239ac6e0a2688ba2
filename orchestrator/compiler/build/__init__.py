"""Graph to library."""
