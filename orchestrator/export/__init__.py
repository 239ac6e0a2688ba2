"""Writing and reading the one file that runs without the model's code."""
