"""Training of low-rank heads on stored embeddings."""
