"""Answer and retrieval metrics, paired comparison and the report."""
