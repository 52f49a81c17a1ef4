"""Sources, shard plans and collation."""
