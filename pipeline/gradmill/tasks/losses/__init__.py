"""One loss for each sample of a batch."""
