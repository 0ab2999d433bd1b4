// Moves a patch to shared memory through registers, and encodes it on the way.
// A small table holds the offsets of the patch's columns and rows, so the loads know no geometry.
#pragma once
#include "patch.cuh"
#include "window.cuh"

// What a thread loads at a time, for every channel of a chunk. operand.py has the conditions.
enum Access {
  CELLS,        // one cell, an element at a time
  VECTORS,      // one cell, whose channels are contiguous. Neighbouring threads take its chunks
  PAIRS,        // two 16-bit neighbours along the row, the first of them at an even index
  PARTED_PAIRS  // the same, for a row of two runs
};

// start() issues the loads of a first round, DEPTH for each thread, and finish() stores them.
// ROUNDS: there may be more rounds. RAGGED: the last chunk may lack channels.
template <class T, Access ACCESS, int DEPTH, bool ROUNDS, bool RAGGED>
class Stager {
 public:
  DEVICE explicit Stager(const Patch& patch) : patch(patch) {}

  // Fills `to` with the patch's columns, then its rows. Rows and columns start on different warps,
  // and `first_thread` moves both, so that a block's small tables fill at once.
  template <bool RUNS, bool EXTENDS>
  DEVICE void locate(const Index (&origin)[4], int boundary, i64* to, int first_thread) {
    static_assert(!(PAIRED && EXTENDS));
    table = to, odd = origin[3] & 1;
    int thread = u32(stager_id() + STAGERS - first_thread) % STAGERS, loads = patch.loads.value;
    int rows = ACCESS == VECTORS ? int(patch.rows) : int(patch.chunks.value) * int(patch.rows);
#pragma unroll 1
    for (int row = thread; row < rows; row += STAGERS) {
      int chunk = row;
      i64 offset = offset_of<0, 2, RUNS, EXTENDS>(patch, origin, boundary, chunk);
      to[loads + row] = exists(offset) ? offset + chunk * CHUNK * patch.channel_stride : NOWHERE;
    }
#pragma unroll 1
    for (int column = STAGERS - 1 - thread; column < loads; column += STAGERS) {
      int rest = column;
      Index first = origin[3] - odd + 2 * column;
      if (PAIRED) to[column] = within(first, patch.axis[3].size) ? first * i64(sizeof(T)) : NOWHERE;
      else to[column] = offset_of<3, 3, RUNS, EXTENDS>(patch, origin, boundary, rest);
    }
  }

  DEVICE void start(const T* first_channel, int channel_count) {
    array = opaque(i64(first_channel)), channels = channel_count;
    fetch(stager_id());
  }

  // `put(cell, words)` stores one encoded chunk. LEFT and TRANSPOSED are those of the formats.
  // With SCALES it applies `scale`, and returns the range of this thread's values.
  template <bool LEFT, bool TRANSPOSED, class Put>
  DEVICE Range finish(Put put, float scale = 1) {
    Range range;
#pragma unroll 1
    for (int first = stager_id();;) {
      if constexpr (SCALES) add_to(range);
      if (has_extremes()) store<LEFT, TRANSPOSED, true>(first, put, scale);
      else store<LEFT, TRANSPOSED, false>(first, put, scale);
      first += DEPTH * STAGERS;
      if (!ROUNDS || first >= items()) return range;
      fetch(first);
    }
  }

 private:
  static constexpr bool PAIRED = ACCESS == PAIRS || ACCESS == PARTED_PAIRS;
  static constexpr int WIDTH = ACCESS == VECTORS ? 16 / sizeof(T) : 1;  // channels in one load
  static constexpr int BYTES = (1 + PAIRED) * WIDTH * sizeof(T), WORDS = (BYTES + 3) / 4;
  static_assert(!(ACCESS == VECTORS && RAGGED) && (!PAIRED || sizeof(T) == 2));

  const Patch& patch;
  const i64* table;
  i64 array;
  int channels, odd;
  // Untouched until they are stored, so that nothing waits for the loads.
  u32 words[DEPTH][CHUNK / WIDTH][WORDS];

  DEVICE int items_per_chunk() const { return int(patch.rows) * int(patch.loads.value); }

  DEVICE int items() const {
    int chunks = ACCESS == VECTORS ? int(patch.chunks.value) : u32(channels + CHUNK - 1) / CHUNK;
    return chunks * items_per_chunk();
  }

  DEVICE void fetch(int first) {
    i64 addresses[DEPTH], stride = ACCESS == VECTORS ? sizeof(T) : patch.channel_stride;
    bool wanted[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      int row = smaller(first + i * STAGERS, items() - 1);
      int channel = ACCESS == VECTORS ? take(row, patch.chunks) * CHUNK : 0;
      int column = take(row, patch.loads);
      addresses[i] = opaque(array + table[column] + table[int(patch.loads.value) + row] +
                            u32(channel * sizeof(T)));
      wanted[i] = first + i * STAGERS < items() && (ACCESS != VECTORS || channel < channels);
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      bool whole = !RAGGED || first + i * STAGERS < u32(channels) / CHUNK * items_per_chunk();
      int count = whole ? CHUNK : u32(channels) % CHUNK;
      bool present = wanted[i] && addresses[i] >= 0;
#pragma unroll
      for (int c = 0; c < CHUNK; c += WIDTH)
        load_if<BYTES>(present && c < count, addresses[i] + c * stride, words[i][c / WIDTH]);
    }
  }

  // The chunk of item i; of a pair, that of its first or `second` cell.
  DEVICE void operands(int i, bool second, Operand (&values)[Format::CHANNELS]) const {
#pragma unroll
    for (int c = 0; c < CHUNK; ++c) {
      u32 word;
      const u32* from = &word;
      if constexpr (PAIRED)
        word = __byte_perm(words[i][c & ~1][0], words[i][c | 1][0], second ? 0x7632 : 0x5410) >>
               c % 2 * 16;
      else if constexpr (sizeof(T) < 4)
        word = words[i][c / WIDTH][c % WIDTH * sizeof(T) / 4] >> c % WIDTH * sizeof(T) % 4 * 8;
      else from = words[i][c / WIDTH] + c % WIDTH * sizeof(T) / 4;
      T element;
      memcpy(&element, from, sizeof(T));
      set_channel(values, c, element);
    }
  }

  DEVICE void add_to(Range& range) const {
#pragma unroll
    for (int i = 0; i < DEPTH * (1 + PAIRED); ++i) {
      Operand values[Format::CHANNELS];
      operands(i % DEPTH, i >= DEPTH, values);
      range.add(values);
    }
  }

  // One test for the whole round keeps the care for extreme values off the usual path.
  DEVICE bool has_extremes() const {
    if constexpr (same<Format, SplitFloat>) {
      float magnitude = 0;
#pragma unroll
      for (int i = 0; i < DEPTH * (1 + PAIRED); ++i) {
        Operand values[Format::CHANNELS];
        operands(i % DEPTH, i >= DEPTH, values);
        float sum = fabsf(convert<float>(values[0]));
#pragma unroll
        for (int c = 1; c < Format::CHANNELS; ++c) sum += fabsf(convert<float>(values[c]));
        magnitude += sum;
      }
      return SplitFloat::is_extreme(magnitude);
    }
    return false;
  }

  template <bool LEFT, bool TRANSPOSED, bool EXTREME, class Put>
  DEVICE void store(int first, Put put, float scale) const {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      // A single round can overhang the patch only with its last item, so only that needs a test.
      bool inside = (!ROUNDS && i < DEPTH - 1) || first + i * STAGERS < items();
#pragma unroll
      for (int turn = 0; turn < 1 + PAIRED; ++turn) {
        // Half of the lanes begin with their second cell, which keeps the banks apart.
        bool second = turn ^ (ACCESS == PAIRS && lane_id() & 4), wanted = inside;
        int cell = first + i * STAGERS;
        if constexpr (ACCESS == VECTORS) {
          int chunk = take(cell, patch.chunks);
          cell += chunk * int(patch.pitch.value);
        } else if constexpr (PAIRED) {
          int along = 2 * take(cell, patch.loads) + second - odd;
          wanted &= u32(along) < u32(patch.columns());
          if (ACCESS == PARTED_PAIRS)
            along = (along & 1) * int(patch.axis[3].length.value) + (along >> 1);
          cell = cell * patch.columns() + along;
        }
        Operand values[Format::CHANNELS];
        Encoded encoded;
        operands(i, second, values);
        if constexpr (SCALES)
          for (Operand& value : values) value = convert<Operand>(convert<float>(value) * scale);
        Format::template encode<LEFT, TRANSPOSED, EXTREME>(values, encoded);
        if (wanted) put(cell, encoded);
      }
    }
  }
};

// The usual `put`: each unit goes to its slice.
DEVICE auto into_slices(Unit* first_cell, int slice_pitch) {
  return
      [=](int cell, const Encoded& words) { store_units(words, first_cell + cell, slice_pitch); };
}
