"""What users call, and what is particular to transformers."""
