"""Records, file readers and output folders. Imports nothing else of ours."""
