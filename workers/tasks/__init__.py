"""What a worker can be asked to do with a job."""
