"""Datasets: their sources, splits and labels, and the compiled input pipeline."""
