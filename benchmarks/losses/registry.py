"""All benchmarked losses. To add one, add its spec to `LOSS_SPECS` in one of the modules below."""

from benchmarks.losses import basic, domains, post_training

LOSS_SPECS = basic.LOSS_SPECS | post_training.LOSS_SPECS | domains.LOSS_SPECS
