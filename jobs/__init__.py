"""Short programs for `ray job submit` and `torchrun`. They run from a checkout."""
