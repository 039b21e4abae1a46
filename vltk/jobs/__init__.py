"""Running one job per shard."""
