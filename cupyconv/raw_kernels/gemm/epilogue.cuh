// Writes a block's sums. They pass through shared memory, so that a warp's stores run along the
// result's fastest axis whatever the layout of the fragments.
#pragma once
#include "patch.cuh"

// The pitch keeps the banks apart both for fragments going in and for whole columns coming out.
constexpr int TILE_PITCH = COLUMNS + (ROWS_FASTEST ? 1 : 8);
static_assert(ROWS * TILE_PITCH * sizeof(Sum) <= SLICES * SLICE_PITCH * sizeof(Unit));

DEVICE Sum* shared_tile() { return reinterpret_cast<Sum*>(dynamic_shared()); }

// Where a tile goes. The kernel fills both tables, and then passes a barrier.
struct Destination {
  Y* y;
  int rows, columns;
  i64 row_stride;
  const i64* offsets;  // of each column, in bytes, or NOWHERE
  const Value* bias;   // of each row
};

// `value_at(row, column)` reads the tile.
template <class ValueAt>
DEVICE void write_tile(const Destination& d, const Scalars& scalars, ValueAt value_at) {
  if constexpr (ROWS_FASTEST) {
    constexpr int LANES = ROWS / PARTS;
    static_assert(THREADS % LANES == 0);
    int row = threadIdx.x % LANES;
    if (row >= d.rows) return;
    Value bias = d.bias[row];
    Y* y = d.y + row * d.row_stride;
#pragma unroll 8
    for (int column = threadIdx.x / LANES; column < d.columns; column += THREADS / LANES)
      if (exists(d.offsets[column])) write(plus_bytes(y, d.offsets[column]), value_at(row, column) + bias, scalars);
  } else {
#pragma unroll 1
    for (int column = threadIdx.x; column < d.columns; column += THREADS) {
      if (!exists(d.offsets[column])) continue;
      Y* to = plus_bytes(d.y, d.offsets[column]);
      if (d.rows == ROWS / PARTS && !keeps_old(scalars)) {
        // The usual case, in a third of the instructions.
#pragma unroll
        for (int row = 0; row < ROWS / PARTS; ++row)
          *advance(to, d.row_stride, row) = convert<Y>(scaled(scalars.alpha, value_at(row, column) + d.bias[row]));
      } else {
#pragma unroll 4
        for (int row = 0; row < d.rows; ++row, to += d.row_stride)
          write(to, value_at(row, column) + d.bias[row], scalars);
      }
    }
  }
}
