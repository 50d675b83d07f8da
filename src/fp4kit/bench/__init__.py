"""The private code behind `fp4kit bench` and `fp4kit check`, which share workloads and verification."""
