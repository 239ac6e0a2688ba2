"""Timed events: the log that records them, and the tools that read it."""
