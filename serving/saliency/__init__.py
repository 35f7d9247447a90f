"""Saliency maps for `facecli explain`."""
