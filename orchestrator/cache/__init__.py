"""Entries, locks, eviction, bundles and the remote tier. It knows bytes and keys, and nothing of models."""
