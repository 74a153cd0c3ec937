"""Turns the recorded runs of other agents into trajectories."""
