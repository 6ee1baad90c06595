"""The devices that a search may use: those of this machine, or of a Dask cluster."""
