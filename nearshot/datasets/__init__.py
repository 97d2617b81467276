"""Readers for labeled data: class directories, captions, pairs and query lists."""
