"""Stages of work, and the executors that run them: all that commands share."""
