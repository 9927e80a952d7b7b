"""Finding a checkpoint and reading its files, with NumPy alone."""
