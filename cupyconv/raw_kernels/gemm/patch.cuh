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
  Count run_step, step, size;
  i64 stride;  // in bytes, as are all offsets here
};

struct Patch {
  PatchAxis axis[4];
  Count rows, cells;      // in one chunk
  i64 column_reciprocal;  // ceil(2^31 / columns), which divides a cell's number with no correction
  i64 channel_stride;

  DEVICE int columns() const { return axis[3].cells.value; }
};

// The offset of a cell that holds zero. An address plus one or two of these is negative.
constexpr i64 NOWHERE = -(1LL << 62);
DEVICE bool exists(i64 offset) { return int(offset >> 32) > int(NOWHERE >> 33); }

// The part of a cell's offset that axes FIRST to LAST give. It takes their digits from `cell`.
template <int FIRST, int LAST, bool RUNS, bool EXTENDS>
DEVICE i64 offset_of(const Patch& patch, const Index (&origin)[4], int boundary, int& cell) {
  i64 offset = 0;
  bool inside = true;
#pragma unroll
  for (int a = LAST; a >= FIRST; --a) {
    const PatchAxis& axis = patch.axis[a];
    int along = take(cell, axis.cells);
    Index index = origin[a];
    if (RUNS && a > 0) {
      int run = along;
      along = take(run, axis.length);
      index += run * axis.run_step;
    }
    index += a > 0 ? along * axis.step : along;
    if (EXTENDS && a > 0) index = source_of(boundary, axis.size, index);
    inside &= within(index, axis.size);
    offset += u64(index) * axis.stride;
  }
  return inside ? offset : NOWHERE;
}

// Fills `table` with the patch's columns, then the rows of `chunks` chunks. Rows and columns start
// on different warps, and `first_thread` moves both, so that a block's small tables fill at once.
template <bool RUNS, bool EXTENDS>
DEVICE void locate(const Patch& patch, const Index (&origin)[4], int boundary, int chunks,
                   i64* table, int first_thread) {
  int thread = (threadIdx.x + THREADS - first_thread) % THREADS;
#pragma unroll 1
  for (int row = thread; row < chunks * patch.rows; row += THREADS) {
    int chunk = row;
    i64 offset = offset_of<0, 2, RUNS, EXTENDS>(patch, origin, boundary, chunk);
    table[patch.columns() + row] =
        exists(offset) ? offset + chunk * CHUNK * patch.channel_stride : NOWHERE;
  }
#pragma unroll 1
  for (int column = THREADS - 1 - thread; column < patch.columns(); column += THREADS) {
    int rest = column;
    table[column] = offset_of<3, 3, RUNS, EXTENDS>(patch, origin, boundary, rest);
  }
}

// Moves a patch to shared memory through registers, in rounds of DEPTH cells a thread.
// start() issues the loads of the first round, which then arrive while the previous stage is
// computed. ROUNDS: there may be more rounds. VECTOR: a chunk is contiguous and aligned.
// RAGGED: the last chunk may lack channels.
template <class T, int DEPTH, bool ROUNDS, bool VECTOR, bool RAGGED>
class Stager {
 public:
  DEVICE Stager(const Patch& patch, const i64* table) : patch(patch), table(table) {}

  DEVICE void start(const T* first_channel, int channel_count) {
    array = opaque(i64(first_channel)), channels = channel_count;
    fetch(threadIdx.x);
  }

  template <bool LEFT, bool TRANSPOSED>
  DEVICE void finish(Unit* to) {
#pragma unroll 1
    for (int first = threadIdx.x;;) {
      store<LEFT, TRANSPOSED>(first, to);
      first += DEPTH * THREADS;
      if (!ROUNDS || first >= cells()) break;
      fetch(first);
    }
  }

 private:
  static constexpr int WIDTH = VECTOR ? 16 / sizeof(T) : 1;  // the channels that one load brings
  static constexpr int WORDS = (WIDTH * sizeof(T) + 3) / 4;
  static_assert(!(VECTOR && RAGGED));

  const Patch& patch;
  const i64* table;
  i64 array;
  int channels;
  // Untouched until they are stored, so that nothing waits for the loads.
  u32 words[DEPTH][CHUNK / WIDTH][WORDS];

  DEVICE void operands(int i, Operand (&values)[Format::CHANNELS]) const {
#pragma unroll
    for (int c = 0; c < CHUNK; ++c) {
      const u32* from = words[i][c / WIDTH] + c % WIDTH * sizeof(T) / 4;
      u32 shifted = *from >> c % WIDTH * sizeof(T) % 4 * 8;
      T element;
      memcpy(&element, sizeof(T) < 4 ? &shifted : from, sizeof(T));
      set_channel(values, c, element);
    }
  }

  DEVICE int cells() const { return u32(channels + CHUNK - 1) / CHUNK * int(patch.cells); }

  DEVICE void fetch(int first) {
    i64 addresses[DEPTH], stride = VECTOR ? sizeof(T) : patch.channel_stride;
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      int cell = smaller(first + i * THREADS, cells() - 1);
      int row = __umulhi(2 * cell, u32(patch.column_reciprocal));
      addresses[i] =
          opaque(array + table[cell - row * patch.columns()] + table[patch.columns() + row]);
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      int cell = first + i * THREADS;
      int count = RAGGED && cell >= u32(channels) / CHUNK * int(patch.cells) ? u32(channels) % CHUNK
                                                                             : CHUNK;
      bool present = cell < cells() && addresses[i] >= 0;
#pragma unroll
      for (int c = 0; c < CHUNK; c += WIDTH)
        load_if<WIDTH * sizeof(T)>(present && c < count, addresses[i] + c * stride,
                                   words[i][c / WIDTH]);
    }
  }

  template <bool LEFT, bool TRANSPOSED>
  DEVICE void store(int first, Unit* to) const {
    // One test for the whole round keeps the care for extreme values off the usual path.
    if constexpr (same<Format, SplitFloat>) {
      float magnitude = 0;
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        Operand values[Format::CHANNELS];
        operands(i, values);
        float sum = fabsf(convert<float>(values[0]));
#pragma unroll
        for (int c = 1; c < Format::CHANNELS; ++c) sum += fabsf(convert<float>(values[c]));
        magnitude += sum;
      }
      if (SplitFloat::is_extreme(magnitude)) return encode<LEFT, TRANSPOSED, true>(first, to);
    }
    encode<LEFT, TRANSPOSED, false>(first, to);
  }

  template <bool LEFT, bool TRANSPOSED, bool EXTREME>
  DEVICE void encode(int first, Unit* to) const {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      int cell = first + i * THREADS;
      Operand values[Format::CHANNELS];
      operands(i, values);
      // A single round can overhang the patch only with its last cell, so only that needs a test.
      if ((!ROUNDS && i < DEPTH - 1) || cell < cells())
        store_chunk<LEFT, TRANSPOSED, EXTREME>(values, to + cell, SLICE_PITCH);
    }
  }
};
