"""Model to graph, graph to library. Imported only on a miss."""
