// Moves a box of an array, a *patch*, between global and shared memory. patch.py lays it out.
//
// The move follows the array's order, which the patch need not share: *columns* are the array's
// fastest dimensions and *rows* the others. A thread keeps to one column, and finds the rows in a
// table, so that a vector costs only a few instructions. For a short vector even those are too
// many. A thread then holds a few rows, and *walks* along them in steps that are compiled in.
#pragma once
#include "rows.cuh"

enum Dimension { SAMPLE, GROUP, CHANNEL, DEPTH, HEIGHT, WIDTH, DIMENSIONS };

// Which patch of an array: its number along each dimension.
struct Digits {
  int at[DIMENSIONS];
};

// A divisor whose product with any dividend is below 2^31, which spares take() its correction.
struct SmallDivisor {
  Count value;
  i64 reciprocal;  // ceil(2^31 / value)
};

DEVICE int take(int& number, const SmallDivisor& base) {
  int quotient = __umulhi(2 * number, u32(base.reciprocal));
  int digit = number - quotient * int(base.value);
  number = quotient;
  return digit;
}

struct Side {
  SmallDivisor items;  // cells, or vectors along the fastest dimension
  Count first, step;   // patch number i starts at cell first + i * step
  Count size;          // of the array
  i64 stride;          // in the array, in bytes
  Count pitch, skew;   // in shared memory, in bytes; each whole period of cells adds the skew
};

struct Patch {
  Side side[DIMENSIONS];
  i64 offset;          // of the array's first element, in bytes
  Count start, table;  // in shared memory
  Count rows, columns, row_lanes;
  SmallDivisor column_lanes;
};

// T is an element of the array, and Held one of shared memory. Runs of VECTOR elements along
// FASTEST are aligned, and the patch is contiguous along INNER. RAGGED says that vectors along the
// last axis cannot serve its end, or its extension. WALKERS neighbouring threads walk along a row,
// if any do. USED has a bit for each dimension that is not trivial.
// A few channels or groups that come last are WOVEN into the last axis, which is then FASTEST. The
// patch has all of them.
template <class T, class Held, bool EXTENDS, bool FILLS, int FASTEST, int INNER, int VECTOR,
          bool RAGGED, int WALKERS, int WOVEN, int USED, int... PERIODS>
struct Mover {
  using Cell = Held;
  static constexpr int CONTIGUOUS = INNER;

  const Patch& patch;
  int threads, base;  // the address of the buffer

  DEVICE Mover in(int buffer) const { return {patch, threads, base + buffer}; }

  DEVICE static constexpr bool uses(int d) { return USED >> d & 1; }

  DEVICE static constexpr bool is_column(int d) {
    return d == WIDTH || ((FASTEST != WIDTH || WOVEN > 1) && (d == GROUP || d == CHANNEL));
  }

  // The bytes in shared memory from cell 0 to cell i of a dimension.
  DEVICE int offset(int d, u32 i) const {
    constexpr u32 PERIOD[] = {PERIODS...};
    if (!uses(d) && d != WIDTH) return 0;
    const Side& side = patch.side[d];
    return i * (d == INNER ? sizeof(Held) : int(side.pitch)) +
           (PERIOD[d] > 1 ? i / PERIOD[d] * int(side.skew) : 0);
  }

  DEVICE int address(int sample, int group, int channel, int z, int y, int x) const {
    return base + int(patch.start) + offset(SAMPLE, sample) + offset(GROUP, group) +
           offset(CHANNEL, channel) + offset(DEPTH, z) + offset(HEIGHT, y) + offset(WIDTH, x);
  }

  DEVICE int cells(int d) const { return patch.side[d].items.value * (d == FASTEST ? VECTOR : 1); }

  DEVICE Index origin(int d, const Digits& digits) const {
    return patch.side[d].first + digits.at[d] * patch.side[d].step;
  }

  // Fills the table of rows. A barrier must follow. The table also serves other chunks of channels,
  // if as many of their channels exist.
  DEVICE void locate(const Digits& digits, int boundary) const {
#pragma unroll 1
    for (int row = threadIdx.x; row < patch.rows; row += threads) {
      Place place = {patch.offset - chunk_offset(digits), base + int(patch.start), true};
      int rest = row;
#pragma unroll
      for (int d = HEIGHT; d >= 0; --d)
        if (uses(d) && !is_column(d))
          go<EXTENDS>(place, d, take(rest, patch.side[d].items), digits, boundary);
      store_shared(base + patch.table + row * sizeof(Place), place);
    }
  }

  // Starts to fill the patch. wait_for_patches() ends that.
  DEVICE void load(const T* array, const Digits& digits, const Edges& edges) const {
    Held fill = FILLS ? convert<Held>(edges.fill<Either<FILLS, Value, Held>>()) : Held{};
    visit<true>(array, digits, edges.boundary,
                [&](auto rows, auto columns) { rows.template load<FILLS>(columns, fill); });
  }

  // Writes the sums that the patch holds, their bias included. Only BLENDS applies the scalars.
  DEVICE void store(T* array, const Digits& digits, const Scalars& scalars) const {
    visit<false>(array, digits, CONSTANT,
                 [&](auto rows, auto columns) { rows.store(columns, scalars); });
  }

 private:
  static constexpr int STEPS = 4;  // of a walk, at a time

  DEVICE i64 chunk_offset(const Digits& digits) const {
    return uses(CHANNEL) && !is_column(CHANNEL)
               ? origin(CHANNEL, digits) * patch.side[CHANNEL].stride
               : 0;
  }

  template <bool EXTEND>
  DEVICE void go(Place& place, int d, int i, const Digits& digits, int boundary) const {
    const Side& side = patch.side[d];
    Index cell = origin(d, digits) + i;
    if (EXTEND && d >= DEPTH) cell = source_of(boundary, side.size, cell);
    place.present &= within(cell, side.size);
    place.global += Either<sizeof(Index) == 4, u32, i64>(cell) * side.stride;
    place.shared += offset(d, i);
  }

  template <int N, bool WALKS>
  DEVICE Rows<T, Held, N, FASTEST == INNER, WALKS, WOVEN> rows_from(int first, int step) const {
    constexpr int APART = WOVEN == 1 ? FASTEST : uses(CHANNEL) ? CHANNEL : GROUP;
    return {base + int(patch.table), int(patch.rows), first, step, int(patch.side[APART].pitch)};
  }

  // Calls `move(rows, columns)` for this thread's share of the patch; see Rows.
  template <bool LOADS, class Move>
  DEVICE void visit(const T* array, const Digits& digits, int boundary, Move move) const {
    // Cells before `left`, and from `right` to `end`, are moved singly.
    int left = 0, right = 0, end = 0;
    if constexpr (RAGGED) {
      Index cells = this->cells(WIDTH), first = origin(WIDTH, digits);
      int inside = larger<Index>(smaller<Index>(patch.side[WIDTH].size - first, cells), 0);
      if (EXTENDS) left = larger<Index>(smaller(-first, cells), 0);
      right = inside & -VECTOR, end = EXTENDS ? int(cells) : (inside + VECTOR - 1) & -VECTOR;
    }

    auto is_single = [&](int i) { return RAGGED && (i < left || (i >= right && i < end)); };
    Place start = {i64(array) + chunk_offset(digits), 0, true};
    auto down = [&](auto rows, Place column) {
      const Strip itself[] = {{{0, 0, true}, true}};
      if (LOADS || column.present) move(rows, [&](auto batch) { batch(column, itself); });
    };

    int row = threadIdx.x, first = take(row, patch.column_lanes), lanes = patch.column_lanes.value;
    if constexpr (WALKERS == 0) {
#pragma unroll 1
      for (int column = first; column < patch.columns && row < patch.row_lanes; column += lanes) {
        Place place = start;
        int i = column;
#pragma unroll
        for (int d = CHANNEL; d >= GROUP; --d)
          if (uses(d) && FASTEST != WIDTH) {
            int cell = take(i, patch.side[d].items) * (d == FASTEST ? VECTOR : 1);
            go<false>(place, d, cell, digits, boundary);
          }
        if (FASTEST == WIDTH) i *= VECTOR;
        if (is_single(i)) continue;
        go<EXTENDS && !RAGGED>(place, WIDTH, i, digits, boundary);
        down(rows_from<VECTOR, false>(row, patch.row_lanes), place);
      }
    } else if (row < patch.row_lanes) {
      constexpr int APART = WALKERS * VECTOR;
      Index origin = this->origin(WIDTH, digits), size = patch.side[WIDTH].size;
      int last = LOADS ? cells(WIDTH) : smaller<Index>(cells(WIDTH), size - origin);
      first = (u32(first) / WALKERS * WALKERS * STEPS + u32(first) % WALKERS) * VECTOR;
      move(rows_from<VECTOR, true>(row, patch.row_lanes), [&](auto batch) {
#pragma unroll 1
        for (int i = first; i < last; i += lanes * STEPS * VECTOR) {
          Place column = {start.global + i64(origin + i) * i64(sizeof(T)), offset(WIDTH, i), true};
          Strip strips[STEPS];
#pragma unroll
          for (int k = 0; k < STEPS; ++k) {
            int cell = i + k * APART;
            Place place = {k * APART * int(sizeof(T)), offset(WIDTH, cell) - column.shared,
                           !LOADS || EXTENDS || within(origin + cell, size)};
            strips[k] = {place, (k == 0 || cell < last) && !is_single(cell)};
          }
          batch(column, strips);
        }
      });
    }

    if constexpr (RAGGED)
#pragma unroll 1
      for (int i = threadIdx.x % 8; i < left + end - right; i += 8) {
        Place place = start;
        go<EXTENDS>(place, WIDTH, i < left ? i : i - left + right, digits, boundary);
        down(rows_from<1, false>(threadIdx.x / 8, threads / 8), place);
      }
  }
};

DEVICE void wait_for_patches() {
  if constexpr (ARCH >= 80) wait_for_copies();
  __syncthreads();
}
