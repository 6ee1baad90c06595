"""Expressions: evaluated for a config, deferred to a call, or traced for a C header."""
