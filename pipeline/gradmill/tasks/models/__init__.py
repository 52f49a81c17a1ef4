"""Loads the model that a config describes."""
