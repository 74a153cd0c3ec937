"""Turns the files and data sets that people have into rows."""
