"""Manifest to jobs, and jobs to worker processes. It starts workers by name and never imports them, or torch."""
