"""Everything that changes a graph, or what a tape has recorded."""
