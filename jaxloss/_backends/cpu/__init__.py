"""Tuning for XLA's CPU backend."""
