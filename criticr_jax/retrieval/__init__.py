"""Vector shards, exact search, ScaNN, BM25, and the /retrieve server and client."""
