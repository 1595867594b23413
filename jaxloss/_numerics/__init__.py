"""Numerically stable elementary functions, masking, and barriers that control XLA's fusion."""
