"""Comparisons of stored results, as data, as tables and as a page."""
