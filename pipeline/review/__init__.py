"""`facecli review`: a local page whose decisions become versioned changes to data/."""
