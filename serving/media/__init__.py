"""Image discovery, decoding and resizing."""
