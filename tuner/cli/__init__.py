"""One thin command per library function."""
