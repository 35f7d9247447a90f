"""Evaluation of deployed models on new labelled data, and against each other."""
