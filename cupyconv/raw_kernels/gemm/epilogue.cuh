// Writes a block's sums. They pass through shared memory, so that a warp's stores run along the
// result's fastest axis whatever the layout of the fragments.
#pragma once
#include "patch.cuh"

// The pitch keeps the banks apart both for fragments going in and for whole columns coming out.
constexpr int TILE_PITCH = COLUMNS + (ROWS_FASTEST ? 1 : 8);
// What the tile is to y. Merged phases are rows of the tile, but neighbouring columns of y.
constexpr int FILTERS = ROWS / PARTS / MERGED_PHASES, Y_COLUMNS = COLUMNS * MERGED_PHASES;

// Takes the place of the last stage. The kernel fills it, and passes a barrier.
struct Epilogue {
  alignas(16) Sum tile[ROWS * TILE_PITCH];
  alignas(16) Value bias[FILTERS];
  i64 offsets[Y_COLUMNS];  // of each column in y, in bytes, or NOWHERE
  int places[COLUMNS];     // of each column in the tile, for a kernel that reorders them
};
static_assert(sizeof(Epilogue) <= SLICES * SLICE_PITCH * sizeof(Unit) && FILTERS <= THREADS);

DEVICE Epilogue& epilogue() { return *reinterpret_cast<Epilogue*>(dynamic_shared()); }

// A thread takes WIDTH neighbouring columns, and goes down their rows.
template <int WIDTH, class ValueAt>
DEVICE void write_along_columns(Y* y, i64 row_stride, int columns, Value alpha, ValueAt value_at) {
  struct alignas(WIDTH * sizeof(Y)) Vector {
    Y element[WIDTH];
  };
  constexpr int SPAN = Y_COLUMNS / WIDTH, LANES = SPAN <= 32 ? 32 : SPAN <= 64 ? 64 : 128;
  constexpr int AT_ONCE = THREADS / LANES;
  static_assert(FILTERS % AT_ONCE == 0);
  int first_row = threadIdx.x / LANES;
#pragma unroll 1
  for (int column = threadIdx.x % LANES * WIDTH; column < columns; column += LANES * WIDTH) {
    if (!exists(epilogue().offsets[column])) continue;
    Y* to = advance(plus_bytes(y, epilogue().offsets[column]), row_stride, first_row);
    Vector vectors[FILTERS / AT_ONCE];
#pragma unroll
    for (int row = 0; row < FILTERS; row += AT_ONCE) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        Value value = value_at(first_row + row, column + i) + epilogue().bias[first_row + row];
        vectors[row / AT_ONCE].element[i] = convert<Y>(scaled(alpha, value));
      }
    }
#pragma unroll
    for (int row = 0; row < FILTERS; row += AT_ONCE)
      *reinterpret_cast<Vector*>(advance(to, row_stride, row)) = vectors[row / AT_ONCE];
  }
}

// Writes `rows` rows, `row_stride` apart. `value_at(row, column)` reads the tile.
// `vectors`: the columns come in contiguous groups of WRITE_WIDTH, each aligned in y.
template <class ValueAt>
DEVICE void write_tile(Y* y, const Scalars& scalars, int rows, i64 row_stride, int columns,
                       bool vectors, ValueAt value_at) {
  const Epilogue& e = epilogue();
  if constexpr (ROWS_FASTEST) {
    static_assert(THREADS % FILTERS == 0);
    int row = threadIdx.x % FILTERS;
    if (row >= rows) return;
    Value bias = e.bias[row];
    y += row * row_stride;
#pragma unroll 8
    for (int column = threadIdx.x / FILTERS; column < columns; column += THREADS / FILTERS)
      if (exists(e.offsets[column]))
        write(plus_bytes(y, e.offsets[column]), value_at(row, column) + bias, scalars);
  } else if (rows == FILTERS && !keeps_old(scalars)) {
    // The usual case, in a third of the instructions or fewer.
    if (WRITE_WIDTH > 1 && vectors)
      write_along_columns<WRITE_WIDTH>(y, row_stride, columns, scalars.alpha, value_at);
    else write_along_columns<1>(y, row_stride, columns, scalars.alpha, value_at);
  } else {
#pragma unroll 1
    for (int column = threadIdx.x; column < columns; column += THREADS) {
      if (!exists(e.offsets[column])) continue;
      Y* to = plus_bytes(y, e.offsets[column]);
#pragma unroll 4
      for (int row = 0; row < rows; ++row, to += row_stride)
        write(to, value_at(row, column) + e.bias[row], scalars);
    }
  }
}
