"""Models and their per-sample losses."""
