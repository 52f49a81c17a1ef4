"""Reads the autograd graph, and finds which sample owns each part of it."""
