"""Turns rows of data into batches for the model."""
