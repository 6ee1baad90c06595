"""The database. The only importer of sqlite_utils."""
