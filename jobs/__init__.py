"""Entry points and Ray workers: the only code that knows Ray and Hydra."""
