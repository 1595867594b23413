"""The timing harness behind `python -m jaxloss bench`."""
