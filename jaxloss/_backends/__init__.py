"""Reductions over rows for each platform, and their interface to row ops."""
