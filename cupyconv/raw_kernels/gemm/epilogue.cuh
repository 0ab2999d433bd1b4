// Writes a block's sums. They pass through shared memory, so that a warp's stores run along the
// result's fastest axis whatever the layout of the fragments.
#pragma once
#include "patch.cuh"

// The pitch keeps the banks apart both for fragments going in and for whole columns coming out.
constexpr int TILE_PITCH = COLUMNS + (ROWS_FASTEST ? 1 : 8);
static_assert(ROWS * TILE_PITCH * sizeof(Sum) <= SLICES * SLICE_PITCH * sizeof(Unit));

DEVICE Sum* shared_tile() { return reinterpret_cast<Sum*>(dynamic_shared()); }

// Writes `rows` rows, `row_stride` apart, of `columns` columns at `offsets`. `value_at(row, column)`
// reads the tile, and `bias_of(row)` the bias.
template <class ValueAt, class BiasOf>
DEVICE void write_tile(Y* y, const Scalars& scalars, int rows, i64 row_stride, int columns,
                       const i64* offsets, ValueAt value_at, BiasOf bias_of) {
  if constexpr (ROWS_FASTEST) {
    constexpr int LANES = ROWS / PARTS;
    static_assert(THREADS % LANES == 0);
    int row = threadIdx.x % LANES;
    if (row >= rows) return;
    Value bias = bias_of(row);
    y += row * row_stride;
#pragma unroll 8
    for (int column = threadIdx.x / LANES; column < columns; column += THREADS / LANES)
      if (exists(offsets[column])) write(y + offsets[column], value_at(row, column) + bias, scalars);
  } else {
#pragma unroll 1
    for (int column = threadIdx.x; column < columns; column += THREADS) {
      if (!exists(offsets[column])) continue;
      Y* to = y + offsets[column];
#pragma unroll 8
      for (int row = 0; row < rows; ++row, to += row_stride)
        write(to, value_at(row, column) + bias_of(row), scalars);
    }
  }
}
