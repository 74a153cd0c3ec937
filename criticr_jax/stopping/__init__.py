"""Predicts the quality of a partial answer, and stops the agent early."""
