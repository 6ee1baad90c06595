"""The built-in spaces: a module each, written against the public API."""
