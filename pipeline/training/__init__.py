"""Training of one candidate: the loop, optimizers, checkpoints and screening."""
