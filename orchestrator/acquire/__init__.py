"""Getting an executable: key, look up, lock, build, publish and open."""
