"""Duplicate detection and removal. `finder` runs the first three stages.

1. `candidates` links each photo to related nearest neighbors, which gives `components`.
2. `verification` classifies a pair, by `matching` (thumbnails) and `copy_detection` (full size).
3. `grouping` splits each component into groups whose members are verified against a keeper.
4. `removal` plans, executes and undoes a removal, subject to the rules in `protection`.
"""
