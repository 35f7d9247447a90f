"""Project creation for `facecli init`."""
