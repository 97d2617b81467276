"""A library's persistent state: the SQLite catalog, the removal log and the file caches."""
