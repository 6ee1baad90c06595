"""Reads and writes other tuners' files, and imports results into the database."""
