"""What many tests share. This file imports no torch, so that processes which test the cache start quickly."""
