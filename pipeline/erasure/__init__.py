"""`facecli forget`: removal of a label, and of everything derived from its images."""
