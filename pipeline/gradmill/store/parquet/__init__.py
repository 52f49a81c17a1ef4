"""Writes the gradient column's Parquet pages directly, which is twice as fast as through Arrow."""
