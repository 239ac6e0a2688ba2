"""Every private name, patch and difference between releases of torch and Python."""
