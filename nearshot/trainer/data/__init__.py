"""Training data: labeled sets, splits, and loaders of embeddings and images."""
