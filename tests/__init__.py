"""A regular package, so that a `tests` which some library installed cannot take its name."""
