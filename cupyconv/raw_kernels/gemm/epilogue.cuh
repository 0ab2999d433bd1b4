// Writes sums. A block's sums can pass through shared memory first, so that a warp's stores run
// along the result's fastest axis whatever the layout of the fragments.
#pragma once
#include "patch.cuh"

// Sums on their way out, laid along that axis. The padding keeps the banks apart for fragments
// going in, whose neighbouring registers are columns with mma.sync and rows with wgmma.
template <int TILE_ROWS, int TILE_COLUMNS>
struct SumTile {
  static constexpr int PITCH =
      (ROWS_FASTEST ? TILE_ROWS : TILE_COLUMNS) + (ROWS_FASTEST == WGMMA ? 8 : 4);
  alignas(16) Sum sums[(ROWS_FASTEST ? TILE_COLUMNS : TILE_ROWS) * PITCH];

  DEVICE Sum& operator()(int row, int column) {
    return sums[ROWS_FASTEST ? column * PITCH + row : row * PITCH + column];
  }
};

// Where a tile goes in y.
struct Destination {
  Y* corner;
  int rows, columns;
  i64 row_stride;
  const i64* offsets;  // of each column, in bytes, or NOWHERE
  bool vectors;        // each WRITE_WIDTH along the fastest axis are contiguous and aligned
};

struct Target {
  Y* address;
  bool present;
};

// Writes SIZE vectors of WIDTH elements: `biased_sum(i, element)` goes to `target(i)`.
template <int WIDTH, bool KEEPS_OLD, int SIZE, class TargetOf, class BiasedSum>
DEVICE void write_batch(const Scalars& scalars, TargetOf target, BiasedSum biased_sum) {
  struct alignas(WIDTH * sizeof(Y)) Vector {
    Y element[WIDTH];
  };
  // A load cannot overtake a store, so the whole batch is read before any of it is written.
  Vector vectors[SIZE] = {};
  Target targets[SIZE];
#pragma unroll
  for (int i = 0; i < SIZE; ++i) {
    targets[i] = target(i);
    if (KEEPS_OLD && targets[i].present)
      vectors[i] = *reinterpret_cast<Vector*>(targets[i].address);
  }
#pragma unroll
  for (int i = 0; i < SIZE; ++i)
#pragma unroll
    for (int j = 0; j < WIDTH; ++j)
      vectors[i].element[j] = blend<KEEPS_OLD>(biased_sum(i, j), vectors[i].element[j], scalars);
#pragma unroll
  for (int i = 0; i < SIZE; ++i)
    store(reinterpret_cast<Vector*>(targets[i].address), vectors[i], targets[i].present);
}

// The same for vectors `first` to `count`, in batches.
template <int WIDTH, bool KEEPS_OLD, int SIZE, class TargetOf, class BiasedSum>
DEVICE void write_vectors(int first, int count, const Scalars& scalars, TargetOf target,
                          BiasedSum biased_sum) {
#pragma unroll 1
  for (; first + SIZE <= count; first += SIZE)
    write_batch<WIDTH, KEEPS_OLD, SIZE>(
        scalars, [&](int i) { return target(first + i); },
        [&](int i, int j) { return biased_sum(first + i, j); });
  if constexpr (SIZE > 1)
    write_vectors<WIDTH, KEEPS_OLD, 1>(first, count, scalars, target, biased_sum);
}

// The most crews, each of enough lanes to cover `span`, among which `rows` divide in fours.
DEVICE constexpr int crews_for(int span, int rows) {
  int crews = 1;
  while (THREADS >= 2 * crews * span && THREADS % (2 * crews) == 0 && rows % (8 * crews) == 0)
    crews *= 2;
  return crews;
}

// A thread takes WIDTH neighbouring columns and goes down some of their rows; or, with
// ROWS_FASTEST, WIDTH neighbouring rows and some of their columns.
template <int Y_ROWS, int Y_COLUMNS, int WIDTH, bool KEEPS_OLD, class BiasedSum>
DEVICE void write_tile_by(const Destination& to, const Scalars& scalars, BiasedSum biased_sum) {
  constexpr int BATCH = 8;
  u32 thread = threadIdx.x;
  if constexpr (ROWS_FASTEST) {
    constexpr int LANES = Y_ROWS / WIDTH, CREWS = THREADS / LANES;
    int row = thread % LANES * WIDTH, first = thread / LANES;
    if (row >= to.rows || first >= CREWS) return;
    write_vectors<WIDTH, KEEPS_OLD, smaller(BATCH, (Y_COLUMNS + CREWS - 1) / CREWS)>(
        0, (to.columns - first + CREWS - 1) / CREWS, scalars,
        [&](int i) {
          i64 offset = to.offsets[first + i * CREWS];
          return Target{plus_bytes(to.corner + row * to.row_stride, offset), exists(offset)};
        },
        [&](int i, int j) { return biased_sum(row + j, first + i * CREWS); });
  } else {
    constexpr int CREWS = crews_for(Y_COLUMNS / WIDTH, Y_ROWS);
    constexpr int LANES = THREADS / CREWS, SHARE = Y_ROWS / CREWS;
    int first = thread / LANES * SHARE;
#pragma unroll 1
    for (int column = thread % LANES * WIDTH; column < to.columns; column += LANES * WIDTH) {
      if (!exists(to.offsets[column])) continue;
      Y* top = advance(plus_bytes(to.corner, to.offsets[column]), to.row_stride, first);
      i64 pitch = opaque(to.row_stride * i64(sizeof(Y)));
      write_vectors<WIDTH, KEEPS_OLD, smaller(BATCH, SHARE)>(
          0, smaller(SHARE, to.rows - first), scalars,
          [&](int i) { return Target{plus_bytes(top, i * pitch), true}; },
          [&](int i, int j) { return biased_sum(first + i, column + j); });
    }
  }
}

// The block writes up to Y_ROWS x Y_COLUMNS values `biased_sum(row, column)`.
template <int Y_ROWS, int Y_COLUMNS, class BiasedSum>
DEVICE void write_tile(const Destination& to, const Scalars& scalars, BiasedSum biased_sum) {
  constexpr int WIDTH = WRITE_WIDTH;
  bool vectors = WIDTH > 1 && to.vectors;
  if (BLENDS && keeps_old(scalars)) {
    if (vectors) write_tile_by<Y_ROWS, Y_COLUMNS, WIDTH, true>(to, scalars, biased_sum);
    else write_tile_by<Y_ROWS, Y_COLUMNS, 1, true>(to, scalars, biased_sum);
  } else {
    if (vectors) write_tile_by<Y_ROWS, Y_COLUMNS, WIDTH, false>(to, scalars, biased_sum);
    else write_tile_by<Y_ROWS, Y_COLUMNS, 1, false>(to, scalars, biased_sum);
  }
}
