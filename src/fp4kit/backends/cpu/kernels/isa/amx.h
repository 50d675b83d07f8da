// The micro-kernel of bf16_tile.h for AMX. The weights are the A operand of tdpbf16ps, and the tokens are B.
//
// Tile registers 0 to 3 hold 2 x 2 accumulators, 4 and 5 hold 16 rows of weights each, and 6 and 7 hold a strip each.

// Other code on this thread, such as oneDNN, sets up the registers in its own way, so every task does it anew.
INLINE void begin_multiplying(void) {
  static const struct {
    u8 palette, start_row, reserved[14];
    u16 row_bytes[16];
    u8 rows[16];
  } config = {.palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&config);
}

// Releasing the registers spares the system from saving them at each context switch.
INLINE void end_multiplying(void) { _tile_release(); }

INLINE void multiply_strips(int strips, const Bf16Weights w, const u16* x, i64 columns, StripSums acc[]) {
  // GCC does not know that a tile load reads memory, so it could otherwise delay the stores before it.
  __asm__ volatile("" ::: "memory");

  _tile_loadd(0, acc[0][0], 64);
  _tile_loadd(1, acc[0][16], 64);
  if (strips == 2) {
    _tile_loadd(2, acc[1][0], 64);
    _tile_loadd(3, acc[1][16], 64);
  }

  // The tokens are loaded with the streaming hint, so that they do not push the weights out of L1.
  for (i64 k = 0; k < columns; k += K_STEP) {
    _tile_stream_loadd(6, x + k * STRIP_M, 64);
    _tile_loadd(4, &w[0][k], sizeof w[0]);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, &w[16][k], sizeof w[0]);
    _tile_dpbf16ps(1, 5, 6);
    if (strips == 2) {
      _tile_stream_loadd(7, x + (columns + k) * STRIP_M, 64);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
  }

  _tile_stored(0, acc[0][0], 64);
  _tile_stored(1, acc[0][16], 64);
  if (strips == 2) {
    _tile_stored(2, acc[1][0], 64);
    _tile_stored(3, acc[1][16], 64);
  }
}
