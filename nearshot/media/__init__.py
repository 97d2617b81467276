"""Reads image files into upright sRGB pixels and metadata. Start at `reader.read_image`."""
