"""A run's folder: its files' formats, its settings, its locks, and the journal of `predict`."""
