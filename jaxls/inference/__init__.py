"""Prediction with a complete run."""
