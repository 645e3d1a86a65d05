"""`select`: the indexer, which chooses the compressed KV that attention sees."""
