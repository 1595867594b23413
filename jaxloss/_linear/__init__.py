"""Fused linear losses: the matmuls, the chunk loop and their sharding."""
