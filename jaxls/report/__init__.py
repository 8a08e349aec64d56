"""Renders results as figures, tables and HTML pages."""
