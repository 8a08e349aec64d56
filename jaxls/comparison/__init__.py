"""Trains methods × seeds, and computes the statistics that the report shows."""
