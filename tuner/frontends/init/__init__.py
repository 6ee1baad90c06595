"""`init`: guesses a TOML space from a kernel's source."""
