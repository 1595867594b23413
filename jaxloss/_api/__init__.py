"""Loss wrappers: input conversion, options, value checks, masking, weighting and reduction."""
