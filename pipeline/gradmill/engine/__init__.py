"""Per-sample gradients: the graph walk, the rules, the reducers, chunking."""
