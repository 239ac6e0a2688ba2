"""A call's tensors, structure and sizes."""
