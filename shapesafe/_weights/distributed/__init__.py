"""What differs when a model is sharded over several ranks, as under `fully_shard`."""
