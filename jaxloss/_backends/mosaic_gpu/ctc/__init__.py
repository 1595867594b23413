"""The kernel for the two recursions of CTC."""
