"""The report: one HTML page that answers three questions."""
