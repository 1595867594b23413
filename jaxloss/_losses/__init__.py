"""The public losses, with one module for each family."""
