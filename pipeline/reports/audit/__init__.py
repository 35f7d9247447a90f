"""The data audit: duplicates and label issues."""
