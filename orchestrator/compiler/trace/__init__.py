"""From a forward's ATen calls to a graph."""
