"""MLflow logging for stages and sweeps, and run comparison."""
