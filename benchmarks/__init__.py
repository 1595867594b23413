"""Benchmarks and checks that are not part of the package. Run them as modules."""
