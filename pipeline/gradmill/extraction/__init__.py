"""An extraction without its scheduler: the plan, and the work on one shard."""
