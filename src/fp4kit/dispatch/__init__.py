"""From a problem to its plan: the choice of back end, the self-test of unproven kernels, and the cache."""
