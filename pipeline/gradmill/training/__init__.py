"""Records per-sample gradients while a model trains."""
