"""Directory scanning, which reconciles the catalog with the file system."""
