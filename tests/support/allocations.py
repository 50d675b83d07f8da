"""Measures what a call allocates through torch."""

from torch.profiler import ProfilerActivity, profile


def cpu_allocations(call):
    """The bytes that each of the call's operators allocates on the CPU."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        call()
    return [max(event.self_cpu_memory_usage, 0) for event in profiler.events()]
