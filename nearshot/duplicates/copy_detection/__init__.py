"""Full-resolution comparison that distinguishes a re-encoded or resized copy from an edit."""
