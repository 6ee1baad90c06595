"""Exports a tuned plan as C and other text."""
