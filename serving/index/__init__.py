"""Image files, their items and embeddings in SQLite. Deleting the index costs only time."""
