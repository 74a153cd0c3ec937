"""The search loop and the reasoners and critics that it runs."""
