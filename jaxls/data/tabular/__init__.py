"""Reads tables and encodes their columns. Its modules import pyarrow, so other packages import them lazily."""
