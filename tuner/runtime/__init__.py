"""What applications call: lookup, `load` and streams."""
