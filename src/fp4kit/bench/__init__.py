"""Private: what `fp4kit bench` is made of. `fp4kit check` shares its workloads and its verification."""
