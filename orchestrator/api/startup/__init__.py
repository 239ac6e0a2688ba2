"""What each process runs first under `orchestrate run`."""
