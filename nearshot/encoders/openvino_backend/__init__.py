"""CPU inference on OpenVINO, and the cache of converted models."""
