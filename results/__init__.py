"""The starter results: measured searches and probes, a file for each device and driver."""
