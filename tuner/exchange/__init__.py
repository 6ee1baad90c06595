"""Results from elsewhere and for elsewhere: other tuners' formats, and merging."""
