"""The ways to score that need the model itself, and not only stored rows."""
