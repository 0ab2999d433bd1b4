// Staging: a box of an array, halo included, goes to shared memory once and serves every tap.
//
// A patch has four axes (the batch, then three spatial ones) and some chunks of channels. Its cells
// are numbered chunk by chunk, row-major. The offset of a cell in the array is the sum of a row's
// entry and a column's entry in a small table, which is where padding, boundaries, strides and
// dilation are settled, so the loads themselves know nothing of them.
#pragma once
#include "../geometry.cuh"
#include "block.cuh"

// Cell `run * length + i` of the axis holds element `origin + run * run_step + i * step`.
// A strided correlation keeps one run for each residue of the stride, so that neighbouring
// outputs always read neighbouring cells.
struct PatchAxis {
  Divisor cells, length;
  i64 run_step, step, size, stride;
};

struct Patch {
  PatchAxis axis[4];
  i64 rows, cells;  // in one chunk
  i64 channel_stride;

  DEVICE int columns() const { return axis[3].cells.value; }
};

// The offset of a cell that holds zero. The sum of two entries is still far from any real offset.
constexpr i64 NOWHERE = -(1LL << 62);
DEVICE bool exists(i64 offset) { return int(offset >> 32) > int(NOWHERE >> 33); }

// The part of a cell's offset that axes FIRST to LAST give. It takes their digits from `cell`.
template <int FIRST, int LAST, bool EXTENDS>
DEVICE i64 offset_of(const Patch& patch, const i64 (&origin)[4], i64 boundary, int& cell) {
  i64 offset = 0;
  bool inside = true;
#pragma unroll
  for (int a = LAST; a >= FIRST; --a) {
    const PatchAxis& axis = patch.axis[a];
    int run = take(cell, axis.cells), along = a == 0 ? run : take(run, axis.length);
    i64 index = origin[a] + (a == 0 ? along : run * axis.run_step + along * axis.step);
    if (EXTENDS && a > 0) index = source_of(boundary, axis.size, index);
    inside &= u64(index) < u64(axis.size);
    offset += u64(index) * axis.stride;
  }
  return inside ? offset : NOWHERE;
}

// Fills `table` with the patch's columns, then the rows of `chunks` chunks. Rows and columns start
// on different warps, and `first_thread` moves both, so that a block's small tables fill at once.
template <bool EXTENDS>
DEVICE void locate(const Patch& patch, const i64 (&origin)[4], i64 boundary, int chunks, i64* table,
                   int first_thread = 0) {
  int thread = (threadIdx.x + THREADS - first_thread) % THREADS;
#pragma unroll 1
  for (int row = thread; row < chunks * int(patch.rows); row += THREADS) {
    int chunk = row;
    i64 offset = offset_of<0, 2, EXTENDS>(patch, origin, boundary, chunk);
    table[patch.columns() + row] = exists(offset) ? offset + chunk * CHUNK * patch.channel_stride : NOWHERE;
  }
#pragma unroll 1
  for (int column = THREADS - 1 - thread; column < patch.columns(); column += THREADS) {
    int rest = column;
    table[column] = offset_of<3, 3, EXTENDS>(patch, origin, boundary, rest);
  }
}

// Moves a patch to shared memory in rounds of DEPTH cells a thread. All loads of a round are in
// flight together, which is why fetch() and store() are apart.
// VECTOR: a chunk is contiguous and aligned. RAGGED: the last chunk may lack channels.
template <class T, int DEPTH, bool VECTOR, bool RAGGED>
struct Stager {
  static constexpr int ROUND = DEPTH * THREADS;
  struct alignas(VECTOR ? 16 : alignof(T)) Chunk { T channel[CHUNK]; };

  const Patch& patch;
  const i64* table;
  const T* array;  // at the first channel
  int channels;
  int cells = (channels + CHUNK - 1) / CHUNK * int(patch.cells);
  Chunk chunks[DEPTH];

  DEVICE void fetch(int round) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      int cell = round * ROUND + i * THREADS + threadIdx.x;
      int row = smaller(cell, cells - 1), column = take(row, patch.axis[3].cells);
      i64 offset = table[column] + table[patch.columns() + row];
      bool present = cell < cells && exists(offset);
      int count = RAGGED && cell >= channels / CHUNK * int(patch.cells) ? channels % CHUNK : CHUNK;
      const T* from = array + (present ? offset : 0);
      if constexpr (VECTOR) {
        static_assert(!RAGGED);
        chunks[i] = {};
        if (present) chunks[i] = *reinterpret_cast<const Chunk*>(from);
      } else {
#pragma unroll
        for (int c = 0; c < CHUNK; ++c, from += patch.channel_stride)
          chunks[i].channel[c] = present && c < count ? *from : T{};
      }
    }
  }

  template <bool LEFT, bool TRANSPOSED>
  DEVICE void store(int round, Unit* to) const {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      int cell = round * ROUND + i * THREADS + threadIdx.x;
      if (cell < cells) store_chunk<LEFT, TRANSPOSED>(chunks[i].channel, to + cell, SLICE_PITCH);
    }
  }
};
