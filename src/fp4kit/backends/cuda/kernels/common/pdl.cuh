// Programmatic dependent launch (PDL): a kernel starts while the one before it in the stream still runs.
//
// That earlier kernel may be writing any of our inputs, weights too. So until `pdl_wait`, a kernel only computes
// addresses and prefetches to L2, which is coherent. For the same reason no load is `ld.global.nc`: the assembler would
// move such a load above the wait.
//
// There is one exception. An MoE layer's gate and up let its down start only after their own wait. So everything before
// them has ended, and down may read anything but their outputs before it waits. That also holds with fp8_prepare
// between them, except that its outputs must wait too.
#pragma once
#include "common/types.cuh"

#if __CUDA_ARCH__ >= 900
// Lets the next kernel in the stream start, once every CTA of this one has called it or exited.
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
// Returns when the previous kernel has ended and its stores are visible.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
// Older chips lack PDL, and jit/driver.py does not ask them to overlap kernels.
DEVICE void pdl_launch_dependents() {}
DEVICE void pdl_wait() {}
#endif

// Waits like `pdl_wait`, but only after `values` have been computed. The whole CTA must call it.
//
// In code without branches, the assembler lifts a plain wait above the address arithmetic that was meant to overlap the
// previous kernel. It cannot lift the wait above a barrier, and this barrier takes the values as its input.
template <typename... Values>
DEVICE void pdl_wait_after(Values... values) {
  __syncthreads_or(((u64)values ^ ...) != 0);
  pdl_wait();
}
