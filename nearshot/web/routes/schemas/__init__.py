"""Request and response models, which map Python names to the names in the HTTP API."""
