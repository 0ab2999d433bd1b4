// Encodes the filters for correlate.cu, so that staging them is a plain asynchronous copy.
// The result is [group][row block][chunk][tap][slice][row] of units, zero past the real filters and
// channels. A complex filter becomes two rows: they give the real and the imaginary part of y.
// With MERGED_PHASES, each filter is that many in a row; correlate.cuh explains.
//
// For TwoHalves a first launch, which packs them as SplitFloat, NOTES each block's range. The
// second reads those, scales the filters, and puts their whole range before the notes.
#include "../geometry.cuh"
#include "window.cuh"

struct Params {
  Scalars scalars;
  Count cells, filters, channels, notes;
  Divisor row_blocks, chunks, taps[3];
  View w;
  i64 tap_stride[3], phase_stride;
};

// Channel values for the row that gives the real part (0) or the imaginary part (1) of w * x.
template <class T>
DEVICE T row_of(T value, int part) {
  if constexpr (is_complex<T>) return part ? T{value.im, value.re} : T{value.re, -value.im};
  else return value;
}

// Returns the range of the cell's values.
template <class Format>  // so that only what this format uses is compiled
DEVICE Range pack_cell(const Params& p, const W* w, Y* y, Index index, float scale) {
  // A warp takes 4 rows of 8 taps: whole sectors both in w and in the result.
  int row = index % 4;
  index /= 4;
  i64 w_at = 0;
  Index tap = 0, taps = 1;
#pragma unroll
  for (int a = 2; a >= 0; --a) {
    Index along = take(index, p.taps[a]);
    w_at += along * p.tap_stride[a], tap += along * taps, taps *= p.taps[a].value;
  }
  row += index % (PACKED_ROWS / 4) * 4;
  index /= PACKED_ROWS / 4;
  Unit* to = reinterpret_cast<Unit*>(y) + i64(index * taps + tap) * SLICES * PACKED_ROWS + row;
  Index channel = take(index, p.chunks) * CHUNK;
  // Rows 2q and 2q + 1 of every eight go to the same lane of wgmma. Give it ROW_GROUP neighbours.
  int within = row % (4 * ROW_GROUP);
  row += within % 8 / 2 * ROW_GROUP + within / 8 * 2 + within % 2 - within;
  Index filter = (take(index, p.row_blocks) * PACKED_ROWS + row) / PARTS;
  w_at += p.w.at(filter / MERGED_PHASES, index, channel) + filter % MERGED_PHASES * p.phase_stride;

  W elements[CHUNK];  // all in flight together
#pragma unroll
  for (int c = 0; c < CHUNK; ++c)
    elements[c] = load(w + w_at + c * p.w.channel, filter < p.filters && channel + c < p.channels);
  typename Format::Operand values[Format::CHANNELS];
#pragma unroll
  for (int c = 0; c < CHUNK; ++c)
    set_channel(values, c, row_of(conjugate_if<CONJUGATE_W>(convert<Value>(elements[c])), row % 2));
  Range range;
  if constexpr (NOTES) range.add(values);
  if constexpr (SCALES)
    for (Operand& value : values) value = convert<Operand>(convert<float>(value) * scale);
  Encoded words;
  Format::template encode<true, false, true>(values, words);
  store_units(words, to, PACKED_ROWS);
  return range;
}

// Every thread gets the range of the whole block.
DEVICE Range of_block(Range range) {
  __shared__ u64 warps[PACK_THREADS / 32];
  range = range.of_warp();
  if (threadIdx.x % 32 == 0) memcpy(warps + threadIdx.x / 32, &range, sizeof range);
  __syncthreads();
  for (u64 other : warps) range.add(Range{u32(other), u32(other >> 32)});
  return range;
}

#define MORE_ARRAYS Range *ranges,
KERNEL_WITH(gemm_pack_filters, MORE_ARRAYS, PACK_THREADS) {
  Range range;
  if constexpr (SCALES) {
    for (int i = threadIdx.x; i < p.notes; i += PACK_THREADS) range.add(ranges[1 + i]);
    range = of_block(range);
    if (blockIdx.x + threadIdx.x == 0) ranges[0] = range;
  }
  Index index = Index(blockIdx.x) * PACK_THREADS + int(threadIdx.x);
  if (index < p.cells)
    range = pack_cell<Format>(p, w, y, index, SCALES ? power_of_two(range.exponent(0)) : 1);
  if constexpr (NOTES) {
    range = of_block(range);
    if (threadIdx.x == 0) ranges[1 + blockIdx.x] = range;
  }
}
