"""One benchmark spec per loss. `registry.LOSS_SPECS` collects them."""
