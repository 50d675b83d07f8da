// Functions that change no value, but control where the compiler (NVVM) and the assembler (ptxas) compute one.
#pragma once
#include "common/types.cuh"

// Makes the compiler compute a value here and forget how it did so. Without it, the compiler may sink the computation
// past a neighbouring asm statement, or hoist what depends on the value out of a loop. It emits no instruction, so the
// assembler does not see it.
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
template <typename T>
DEVICE void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// Pinning also hides a pointer's address space, which makes its loads and stores generic ones. The assumption tells the
// compiler again that the pointer is global.
template <typename T>
DEVICE void pin_global(T*& pointer) {
  pin(pointer);
  __builtin_assume(__isGlobal(pointer));
}

// Returns the same value through a shuffle from the lane itself, which the assembler can neither repeat nor move.
// Without it, the assembler saves a register by computing the value again at each use, often inside the main loop.
// The whole warp must call it.
template <typename T>
DEVICE T materialize(T value) {
  return __shfl_xor_sync(ALL_LANES, value, 0);
}

template <typename T>
DEVICE T* materialize(T* global_pointer) {
  T* const same = reinterpret_cast<T*>(__shfl_xor_sync(ALL_LANES, reinterpret_cast<u64>(global_pointer), 0));
  __builtin_assume(__isGlobal(same));
  return same;
}
