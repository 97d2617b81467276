"""Evidence that a file must be retained: its name, companions, metadata or use in training."""
