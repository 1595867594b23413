"""`python -m jaxloss tune`, which checks and times the kernels on the local GPU and writes a tuning table."""
