"""Compares stored results: as data, as tables and as an HTML page."""
