"""Private: device facts and the cache of compiled code."""
