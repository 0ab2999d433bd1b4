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

constexpr int BATCH = 8;

// Writes a thread's vectors `first` to `count`, of WIDTH elements, in batches of SIZE.
// Vector i goes `offset(i)` bytes from y; with ROWS_FASTEST that may be NOWHERE.
// `biased_sum(i, element)` reads the tile.
template <int WIDTH, bool KEEPS_OLD, int SIZE = BATCH, class Offset, class BiasedSum>
DEVICE void write_vectors(Y* y, int first, int count, const Scalars& scalars, Offset offset,
                          BiasedSum biased_sum) {
  struct alignas(WIDTH * sizeof(Y)) Vector {
    Y element[WIDTH];
  };
  // A load cannot overtake a store, so a whole batch is read before any of it is written.
#pragma unroll 1
  for (; first + SIZE <= count; first += SIZE) {
    Vector vectors[SIZE] = {};
    i64 offsets[SIZE];
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      offsets[i] = offset(first + i);
      if (KEEPS_OLD && (!ROWS_FASTEST || exists(offsets[i])))
        vectors[i] = *reinterpret_cast<Vector*>(plus_bytes(y, offsets[i]));
    }
#pragma unroll
    for (int i = 0; i < SIZE; ++i)
#pragma unroll
      for (int j = 0; j < WIDTH; ++j)
        vectors[i].element[j] =
            blend<KEEPS_OLD>(biased_sum(first + i, j), vectors[i].element[j], scalars);
#pragma unroll
    for (int i = 0; i < SIZE; ++i)
      if (!ROWS_FASTEST || exists(offsets[i]))
        *reinterpret_cast<Vector*>(plus_bytes(y, offsets[i])) = vectors[i];
  }
  if constexpr (SIZE > 1)
    write_vectors<WIDTH, KEEPS_OLD, 1>(y, first, count, scalars, offset, biased_sum);
}

// A thread takes WIDTH neighbouring columns and goes down some of their rows; or, with
// ROWS_FASTEST, one row and some of its columns.
template <int WIDTH, bool KEEPS_OLD, class ValueAt>
DEVICE void write_tile_by(Y* y, const Scalars& scalars, int rows, i64 row_stride, int columns,
                          ValueAt value_at) {
  const Epilogue& e = epilogue();
  if constexpr (ROWS_FASTEST) {
    constexpr int TEAMS = THREADS / FILTERS, SHARE = (Y_COLUMNS + TEAMS - 1) / TEAMS;
    int row = threadIdx.x % FILTERS, first = threadIdx.x / FILTERS * SHARE;
    if (row >= rows) return;
    Value bias = e.bias[row];
    write_vectors<1, KEEPS_OLD>(
        y + row * row_stride, 0, smaller(SHARE, columns - first), scalars,
        [&](int i) { return e.offsets[first + i]; },
        [&](int i, int) { return value_at(row, first + i) + bias; });
  } else {
    // Enough lanes to span the columns, but no team has less than a batch of rows.
    constexpr int SPAN = Y_COLUMNS / WIDTH, SPANNING = SPAN <= 32 ? 32 : SPAN <= 64 ? 64 : 128;
    constexpr int TEAMS = FILTERS % (BATCH * THREADS / SPANNING) ? 1 : THREADS / SPANNING;
    constexpr int LANES = THREADS / TEAMS, SHARE = FILTERS / TEAMS;
    int first = threadIdx.x / LANES * SHARE;
#pragma unroll 1
    for (int column = threadIdx.x % LANES * WIDTH; column < columns; column += LANES * WIDTH) {
      if (!exists(e.offsets[column])) continue;
      Y* top = advance(plus_bytes(y, e.offsets[column]), row_stride, first);
      i64 pitch = opaque(row_stride * i64(sizeof(Y)));
      write_vectors<WIDTH, KEEPS_OLD>(
          top, 0, smaller(SHARE, rows - first), scalars, [&](int i) { return i * pitch; },
          [&](int i, int j) { return value_at(first + i, column + j) + e.bias[first + i]; });
    }
  }
}

// Writes `rows` rows, `row_stride` apart. `value_at(row, column)` reads the tile.
// `vectors`: the columns come in contiguous groups of WRITE_WIDTH, each aligned in y.
template <class ValueAt>
DEVICE void write_tile(Y* y, const Scalars& scalars, int rows, i64 row_stride, int columns,
                       bool vectors, ValueAt value_at) {
  constexpr int WIDTH = ROWS_FASTEST ? 1 : WRITE_WIDTH;
  if (keeps_old(scalars)) {
    if (WIDTH > 1 && vectors)
      write_tile_by<WIDTH, true>(y, scalars, rows, row_stride, columns, value_at);
    else write_tile_by<1, true>(y, scalars, rows, row_stride, columns, value_at);
  } else {
    if (WIDTH > 1 && vectors)
      write_tile_by<WIDTH, false>(y, scalars, rows, row_stride, columns, value_at);
    else write_tile_by<1, false>(y, scalars, rows, row_stride, columns, value_at);
  }
}
