"""List everything in an image file apart from its pixels, so that removing it loses nothing.

`reading.read_inventory` parses a file into an `Inventory` of hashed fields and payloads, in which
every byte range is accounted for. `comparison.find_unique_content` compares two inventories.
A "technical" field is one that software writes without user input (`technical.py`); it is ignored.
"""
