"""Cached backbone embeddings."""
