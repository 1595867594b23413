"""Derivative rules, sharding, jaxpr utilities and JAX version compatibility."""
