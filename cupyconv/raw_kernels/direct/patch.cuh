// Moves a box of an array, a *patch*, between global and shared memory. patch.py lays it out.
//
// The move follows the array's order, which the patch need not share: *columns* are the array's
// fastest dimensions and *rows* the others. A thread keeps to one column, and finds the rows in a
// table, so that a vector costs only a few instructions.
#pragma once
#include "../output.cuh"
#include "window.cuh"

enum Dimension { SAMPLE, GROUP, CHANNEL, DEPTH, HEIGHT, WIDTH, DIMENSIONS };

// Which patch of an array: its number along each dimension.
struct Digits {
  int at[DIMENSIONS];
};

template <class T>
using SmallBits = Either<sizeof(T) == 1, u8, Either<sizeof(T) == 2, u16, u32>>;

template <class T>
DEVICE T load_shared(int address) {
  T value;
  u32 words[4];
  if constexpr (sizeof(T) >= 8) load_words<sizeof(T)>(address, words);
  else words[0] = shared_at<SmallBits<T>>(address);
  memcpy(&value, words, sizeof value);
  return value;
}

template <class T>
DEVICE void store_shared(int address, const T& value) {
  u32 words[4] = {};
  memcpy(words, &value, sizeof value);
  if constexpr (sizeof(T) >= 8) store_words<sizeof(T)>(address, words);
  else shared_at<SmallBits<T>>(address) = words[0];
}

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

struct alignas(16) Place {
  i64 global;
  int shared, present;
};

template <int N>
struct Constant {
  static constexpr int VALUE = N;
};

// T is an element of the array, and Held one of shared memory. Runs of VECTOR elements along
// FASTEST are aligned, and the patch is contiguous along INNER. RAGGED says that vectors along the
// last axis cannot serve its end, or its extension. USED has a bit for each dimension that is not
// trivial.
template <class T, class Held, bool EXTENDS, bool FILLS, int FASTEST, int INNER, int VECTOR,
          bool RAGGED, int USED, int... PERIODS>
struct Mover {
  using Cell = Held;
  static constexpr int CONTIGUOUS = INNER;

  const Patch& patch;
  int threads, base;  // the address of the buffer

  DEVICE Mover in(int buffer) const { return {patch, threads, base + buffer}; }

  DEVICE static constexpr bool uses(int d) { return USED >> d & 1; }

  DEVICE static constexpr bool is_column(int d) {
    return d == WIDTH || (FASTEST != WIDTH && (d == GROUP || d == CHANNEL));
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
    visit(digits, edges.boundary, [&](auto cells, Place column, int row, int step) {
      constexpr int N = decltype(cells)::VALUE, BATCH = copies(N) ? 4 : N * sizeof(T) == 16 ? 6 : 8;
      column.global += i64(array) + chunk_offset(digits);
#pragma unroll 1
      for (; row + (BATCH - 1) * step < patch.rows; row += BATCH * step)
        load_rows<N, BATCH, false>(column, row, step, fill);
      if (row < patch.rows) load_rows<N, BATCH - 1, true>(column, row, step, fill);
    });
  }

  // Writes the sums that the patch holds, their bias included. Only BLENDS applies the scalars.
  DEVICE void store(T* array, const Digits& digits, const Scalars& scalars) const {
    visit(digits, CONSTANT, [&](auto cells, Place column, int row, int step) {
      constexpr int N = decltype(cells)::VALUE;
      column.global += i64(array) + chunk_offset(digits);
      if (!column.present) return;
#pragma unroll 1
      for (; row + 3 * step < patch.rows; row += 4 * step)
        store_rows<N, 4>(column, row, step, scalars);
#pragma unroll 1
      for (; row < patch.rows; row += step) store_rows<N, 1>(column, row, step, scalars);
    });
  }

 private:
  DEVICE static constexpr bool copies(int cells) {
    bool contiguous = cells == 1 || FASTEST == INNER;
    return ARCH >= 80 && same<T, Held> && contiguous && cells * sizeof(T) >= 4;
  }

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

  // Calls `rows(cells, column, first row, step between rows)` for this thread's columns.
  template <class Rows>
  DEVICE void visit(const Digits& digits, int boundary, Rows rows) const {
    // Cells before `left`, and from `right` to `end`, are moved singly.
    int left = 0, right = 0, end = 0;
    if constexpr (RAGGED) {
      Index cells = this->cells(WIDTH), first = origin(WIDTH, digits);
      int inside = larger<Index>(smaller<Index>(patch.side[WIDTH].size - first, cells), 0);
      if (EXTENDS) left = larger<Index>(smaller(-first, cells), 0);
      right = inside & -VECTOR, end = EXTENDS ? int(cells) : (inside + VECTOR - 1) & -VECTOR;
    }

    int row = threadIdx.x, column = take(row, patch.column_lanes);
#pragma unroll 1
    for (; column < patch.columns && row < patch.row_lanes; column += patch.column_lanes.value) {
      Place place = {0, 0, true};
      int i = column;
#pragma unroll
      for (int d = CHANNEL; d >= GROUP; --d)
        if (uses(d) && is_column(d)) {
          int cell = take(i, patch.side[d].items) * (d == FASTEST ? VECTOR : 1);
          go<false>(place, d, cell, digits, boundary);
        }
      if (FASTEST == WIDTH) i *= VECTOR;
      if (RAGGED && (i < left || (i >= right && i < end))) continue;
      go<EXTENDS && !RAGGED>(place, WIDTH, i, digits, boundary);
      rows(Constant<VECTOR>(), place, row, patch.row_lanes);
    }

    if constexpr (RAGGED)
#pragma unroll 1
      for (int i = threadIdx.x % 8; i < left + end - right; i += 8) {
        Place place = {0, 0, true};
        go<EXTENDS>(place, WIDTH, i < left ? i : i - left + right, digits, boundary);
        rows(Constant<1>(), place, threadIdx.x / 8, threads / 8);
      }
  }

  DEVICE Place place_of(Place column, int row) const {
    Place place = load_shared<Place>(base + patch.table + row * sizeof(Place));
    return {place.global + column.global, place.shared + column.shared,
            place.present & column.present};
  }

  template <int N>
  DEVICE void put(int shared, const Pack<Held, N>& cells) const {
    if constexpr (FASTEST == INNER) store_shared(shared, cells);
    else
#pragma unroll
      for (int i = 0; i < N; ++i) store_shared(shared + offset(FASTEST, i), cells.at[i]);
  }

  template <int N>
  DEVICE Pack<Held, N> get(int shared) const {
    Pack<Held, N> cells;
    if constexpr (FASTEST == INNER) cells = load_shared<Pack<Held, N>>(shared);
    else
#pragma unroll
      for (int i = 0; i < N; ++i) cells.at[i] = load_shared<Held>(shared + offset(FASTEST, i));
    return cells;
  }

  // All the loads of a batch are in flight together. With TAIL, only its first row is certain.
  template <int N, int BATCH, bool TAIL>
  DEVICE void load_rows(Place column, int row, int step, Held fill) const {
    Place places[BATCH];
    Pack<T, N> elements[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      bool exists = !TAIL || b == 0 || row + b * step < patch.rows;
      places[b] = place_of(column, exists ? row + b * step : row);
      if (!copies(N))
        elements[b] = ::load((const Pack<T, N>*)places[b].global, exists && places[b].present);
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      if (TAIL && b > 0 && row + b * step >= patch.rows) break;
      const Place& place = places[b];
      Pack<Held, N> cells;
#pragma unroll
      for (int i = 0; i < N; ++i)
        cells.at[i] =
            copies(N) || (FILLS && !place.present) ? fill : convert<Held>(elements[b].at[i]);
      if constexpr (copies(N))
        if (!FILLS || place.present) {
          copy_async<N * sizeof(T)>(place.shared, (const T*)place.global, place.present);
          continue;
        }
      put(place.shared, cells);
    }
  }

  template <int N, int BATCH>
  DEVICE void store_rows(Place column, int row, int step, const Scalars& scalars) const {
    Place places[BATCH];
    Pack<Held, N> sums[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) places[b] = place_of(column, row + b * step);
#pragma unroll
    for (int b = 0; b < BATCH; ++b) sums[b] = get<N>(places[b].shared);
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      Pack<T, N> elements = {};
      if (BLENDS && keeps_old(scalars) && places[b].present)
        elements = *(const Pack<T, N>*)places[b].global;
#pragma unroll
      for (int i = 0; i < N; ++i)
        if constexpr (BLENDS) elements.at[i] = blend<true>(sums[b].at[i], elements.at[i], scalars);
        else elements.at[i] = sums[b].at[i];
      u32 words[4] = {};
      memcpy(words, &elements, sizeof elements);
      store_if<sizeof elements>(places[b].present, places[b].global, words);
    }
  }
};

DEVICE void wait_for_patches() {
  if constexpr (ARCH >= 80) wait_for_copies();
  __syncthreads();
}
