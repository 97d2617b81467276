"""Maximum inner product search: exact k-NN, and a segmented index with product quantization."""
