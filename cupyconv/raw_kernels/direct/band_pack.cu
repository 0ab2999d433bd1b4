// Builds the bands for band_correlate.cu, as the fragments that its lanes load:
// [group][filter block][chunk][step][row tile][plane][lane] of units.
// After them comes a dense copy of the filters, for the sums that have to be repaired.
#include "band.cuh"

struct Params {
  Scalars scalars;
  Count fragments, weights, chunk, block_filters;
  Divisor steps, chunks, filter_blocks, channels, filters;
  i64 dense;  // where the copy starts, in elements
  Filters w;
};

DEVICE Word band_at(const Params& p, const W* w, Index group, Index first_filter,
                    Index first_channel, u32 row, u32 entry) {
  Output o(row % TILE);
  Entry e(entry % WINDOW);
  Index filter = first_filter + row / TILE, channel = first_channel + entry / WINDOW;
  bool exists = row / TILE < p.block_filters && filter < p.filters.value &&
                entry / WINDOW < p.chunk && channel < p.channels.value;
  Word word;
#pragma unroll
  for (int i = 0; i < PAIR; ++i) {
    Tap tap(Depth::tap(o.z, Depths::cell(e.z)), Height::tap(o.y, Heights::cell(e.y)),
            Width::tap(o.x, Widths::cell(e.x) + i));
    bool present = exists && tap.z >= 0 && tap.y >= 0 && tap.x >= 0;
    word.at[i] = convert<Cell>(load(w + p.w.at(filter, group, channel, tap), present));
  }
  return word;
}

KERNEL(band_pack, THREADS) {
  Index index = Index(blockIdx.x) * THREADS + int(threadIdx.x);
  if (index < p.weights) {
    Index group = index / TAPS, channel = take(group, p.channels), filter = take(group, p.filters);
    y[p.dense + index] = convert<Y>(w[p.w.at(filter, group, channel, Tap(index % TAPS))]);
  }
  int lane = index % 32;
  Index fragment = index / 32, group = fragment / ROW_TILES;
  if (fragment >= p.fragments) return;
  int row = fragment % ROW_TILES * 16 + lane / 4, entry = take(group, p.steps) * 8 + lane % 4;
  Index channel = take(group, p.chunks) * p.chunk;
  Index filter = take(group, p.filter_blocks) * p.block_filters;
  Word words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = band_at(p, w, group, filter, channel, row + i % 2 * 8, entry + i / 2 * 4);
  u32 planes[Format::PLANES][4];
  encode<true, true>(words, planes);
#pragma unroll
  for (int i = 0; i < Format::PLANES; ++i)
    reinterpret_cast<Unit*>(y)[(i64(fragment) * Format::PLANES + i) * 32 + lane] = {
        {planes[i][0], planes[i][1], planes[i][2], planes[i][3]}};
}
