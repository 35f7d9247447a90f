"""Speed, accuracy and threshold selection for face recognition."""
