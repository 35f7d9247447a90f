"""Downloads of public data sets and of the images in URL lists."""
