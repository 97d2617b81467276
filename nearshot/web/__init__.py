"""The HTTP API over `Library`, and the single-page client in `static/`."""
