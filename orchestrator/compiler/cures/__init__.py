"""Avoiding the faults of Inductor. `table` lists each with its cure."""
