"""One parser per file format. Each splits a file into image data, metadata blocks and payloads."""
