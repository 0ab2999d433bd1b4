// Moves one thread's vectors between global and shared memory, a batch of a patch's rows at a time.
// A vector lies at the sum of two places: its row's, from a table, and its column's.
#pragma once
#include "../output.cuh"
#include "window.cuh"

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

struct alignas(16) Place {
  i64 global;
  int shared, present;

  DEVICE Place operator+(Place other) const {
    return {global + other.global, shared + other.shared, present & other.present};
  }
};

// A row or a column, as one of a batch that may overhang the patch.
struct Strip {
  Place place;
  bool exists;
};

// T is an element of the array, and Held one of shared memory. A vector has N of them, which stay
// together there if CONTIGUOUS. For each batch, `columns(move)` calls `move(column, strips)` for
// the thread's columns. The strips are placed relative to that column; only a thread that WALKS has
// more than one.
// The array may have several vectors WOVEN together, cell by cell. They move as one, and lie apart
// in shared memory.
template <class T, class Held, int N, bool CONTIGUOUS, bool WALKS, int WOVEN>
struct Rows {
  int table, count;
  int first, step;  // this thread's rows
  int pitch;        // between WOVEN vectors, or between the cells of one that is not CONTIGUOUS

  template <bool FILLS, class Columns>
  DEVICE void load(Columns columns, Held fill) const {
    constexpr int BATCH = COPIES || WALKS ? 4 : larger((N * sizeof(T) == 16 ? 6 : 8) / WOVEN, 1);
    int row = first;
#pragma unroll 1
    for (; row + (BATCH - 1) * step < count; row += BATCH * step)
      load_batch<FILLS, BATCH, false>(row, columns, fill);
    if constexpr (BATCH > 1)
      if (row < count) load_batch<FILLS, BATCH - 1, true>(row, columns, fill);
  }

  template <class Columns>
  DEVICE void store(Columns columns, const Scalars& scalars) const {
    int row = first;
    if constexpr (WOVEN == 1)
#pragma unroll 1
      for (; row + 3 * step < count; row += 4 * step) store_batch<4>(row, columns, scalars);
#pragma unroll 1
    for (; row < count; row += step) store_batch<1>(row, columns, scalars);
  }

 private:
  using Elements = Pack<T, N>;
  using Cells = Pack<Held, N>;
  static constexpr bool COPIES =
      ARCH >= 80 && same<T, Held> && ((CONTIGUOUS && WOVEN == 1) || N == 1) && sizeof(Cells) >= 4;

  DEVICE Place row_at(int row) const { return load_shared<Place>(table + row * sizeof(Place)); }

  // Left to itself, the compiler would add the two again for each strip.
  DEVICE static Place crossing(Place row, Place column) {
    Place place = row + column;
    return WALKS ? Place{opaque(place.global), opaque(place.shared), place.present} : place;
  }

  // With TAIL, only the first row of the batch is certain.
  template <bool FILLS, int BATCH, bool TAIL, class Columns>
  DEVICE void load_batch(int row, Columns columns, Held fill) const {
    Strip rows[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      bool exists = !TAIL || b == 0 || row + b * step < count;
      rows[b] = {row_at(exists ? row + b * step : row), exists};
    }
    columns(
        [&](Place column, const auto& strips) { load_strips<FILLS>(rows, column, strips, fill); });
  }

  // All these loads are in flight together.
  template <bool FILLS, int BATCH, int STRIPS>
  DEVICE void load_strips(const Strip (&rows)[BATCH], Place column, const Strip (&strips)[STRIPS],
                          Held fill) const {
    Place starts[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) starts[b] = crossing(rows[b].place, column);
    Elements elements[STRIPS][BATCH][WOVEN] = {};
#pragma unroll
    for (int k = 0; k < (COPIES ? 0 : STRIPS); ++k)
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        Place place = starts[b] + strips[k].place;
        bool wanted = place.present && rows[b].exists && strips[k].exists;
#pragma unroll
        for (int v = 0; v < WOVEN; ++v)
          elements[k][b][v] = ::load((const Elements*)place.global + v, wanted);
      }
#pragma unroll
    for (int k = 0; k < STRIPS; ++k)
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (!strips[k].exists || !rows[b].exists) break;
#pragma unroll
        for (int v = 0; v < WOVEN; ++v)
          to_shared<FILLS>(starts[b] + strips[k].place, elements[k][b], v, fill);
      }
  }

  // Puts vector v of the loaded elements in its place, or starts the copy that does so.
  template <bool FILLS>
  DEVICE void to_shared(Place place, const Elements (&elements)[WOVEN], int v, Held fill) const {
    place.shared += v * pitch;
    if constexpr (COPIES)
      if (!FILLS || place.present)
        return copy_async<sizeof(Cells)>(place.shared, (const T*)place.global + v, place.present);
    Cells cells;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      T element = elements[(i * WOVEN + v) / N].at[(i * WOVEN + v) % N];
      cells.at[i] = COPIES || (FILLS && !place.present) ? fill : convert<Held>(element);
    }
    if constexpr (CONTIGUOUS) store_shared(place.shared, cells);
    else
#pragma unroll
      for (int i = 0; i < N; ++i) store_shared(place.shared + i * pitch, cells.at[i]);
  }

  template <int BATCH, class Columns>
  DEVICE void store_batch(int row, Columns columns, const Scalars& scalars) const {
    Place rows[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) rows[b] = row_at(row + b * step);
    columns([&](Place column, const auto& strips) { store_strips(rows, column, strips, scalars); });
  }

  template <int BATCH, int STRIPS>
  DEVICE void store_strips(const Place (&rows)[BATCH], Place column, const Strip (&strips)[STRIPS],
                           const Scalars& scalars) const {
    Place starts[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) starts[b] = crossing(rows[b], column);
#pragma unroll
    for (int k = 0; k < STRIPS; ++k) {
      if (!strips[k].exists) continue;
      Cells sums[BATCH][WOVEN];
#pragma unroll
      for (int i = 0; i < BATCH * WOVEN; ++i) {
        int b = i / WOVEN, v = i % WOVEN;
        sums[b][v] = from_shared((starts[b] + strips[k].place).shared + v * pitch);
      }
#pragma unroll
      for (int i = 0; i < BATCH * WOVEN; ++i)
        to_global(starts[i / WOVEN] + strips[k].place, sums[i / WOVEN], i % WOVEN, scalars);
    }
  }

  DEVICE Cells from_shared(int address) const {
    Cells cells;
    if constexpr (CONTIGUOUS) cells = load_shared<Cells>(address);
    else
#pragma unroll
      for (int i = 0; i < N; ++i) cells.at[i] = load_shared<Held>(address + i * pitch);
    return cells;
  }

  // Writes the v-th N elements of the woven sums.
  DEVICE static void to_global(Place place, const Cells (&sums)[WOVEN], int v,
                               const Scalars& scalars) {
    place.global += v * sizeof(Elements);
    Elements elements = {};
    if (BLENDS && keeps_old(scalars) && place.present) elements = *(const Elements*)place.global;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Held sum = sums[(v * N + i) % WOVEN].at[(v * N + i) / WOVEN];
      if constexpr (BLENDS) elements.at[i] = blend<true>(sum, elements.at[i], scalars);
      else elements.at[i] = sum;
    }
    u32 words[4] = {};
    memcpy(words, &elements, sizeof elements);
    store_if<sizeof elements>(place.present, place.global, words);
  }
};
