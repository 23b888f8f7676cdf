"""The command line. Only this package and `spec.run` know Hydra's grammar."""
