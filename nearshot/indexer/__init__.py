"""Indexing: scan directories into the catalog, then decode and embed new content."""
