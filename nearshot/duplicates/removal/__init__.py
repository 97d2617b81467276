"""Planning, execution and restoration of a removal. Files are moved, never deleted."""
