"""The HTML report, its figures and the data audit."""
