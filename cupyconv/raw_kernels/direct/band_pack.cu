// Builds the bands for band_correlate.cu, as the fragments that its lanes load:
// [group][filter block][chunk][step][slide][row tile][plane][lane] of units.
// After them comes a dense copy of the filters, for the sums that have to be repaired. Zeros
// make that as long as the main loop reads ahead.
#include "band.cuh"

struct Params {
  Scalars scalars;
  Count fragments, weights, copied, chunk;
  Divisor steps, chunks, filter_blocks, channels, filters;
  i64 dense;  // where the copy starts, in elements
  Filters w;
};

DEVICE Word band_at(const Params& p, const W* w, Index group, Index filter, Index channel,
                    BandRow row, Entry e, int slide) {
  filter += row.filter, channel += e.channel;
  bool exists = row.exists && e.exists && filter < p.filters.value;
  Word word;
#pragma unroll
  for (int i = 0; i < PAIR; ++i) {
    Index c = channel + (CHANNELS_INNER ? i : 0);
    Tap tap(Depth::tap(row.output.z, e.z + (SLIDE_AXIS == 0 ? slide : 0)),
            Height::tap(row.output.y, e.y + (SLIDE_AXIS == 1 ? slide : 0)),
            Width::tap(row.output.x, e.x + (CHANNELS_INNER ? 0 : i)));
    bool present = exists && c < p.channels.value && tap.z >= 0 && tap.y >= 0 && tap.x >= 0;
    word.at[i] = convert<Cell>(load(w + p.w.at(filter, group, c, tap), present));
  }
  return word;
}

KERNEL(band_pack, THREADS) {
  Index index = Index(blockIdx.x) * THREADS + int(threadIdx.x);
  if (index < p.copied) {
    Index group = index / TAPS, channel = take(group, p.channels), filter = take(group, p.filters);
    y[p.dense + index] =
        convert<Y>(load(w + p.w.at(filter, group, channel, Tap(index % TAPS)), index < p.weights));
  }
  int lane = index % 32;
  Index fragment = index / 32, group = fragment / (ROW_TILES * SLIDES);
  if (fragment >= p.fragments) return;
  // A lane's two rows are neighbours, so that it can store their sums together.
  int row = (fragment % ROW_TILES * 8 + lane / 4) * ROW_OCTETS,
      slide = fragment / ROW_TILES % SLIDES;
  int entry = take(group, p.steps) * 8 + lane % 4;
  Index channel = take(group, p.chunks) * p.chunk;
  Index filter = take(group, p.filter_blocks) * FILTERS;
  Word words[2 * ROW_OCTETS];
#pragma unroll
  for (int i = 0; i < 2 * ROW_OCTETS; ++i)
    words[i] = band_at(p, w, group, filter, channel, BandRow(row + i % ROW_OCTETS),
                       Entry(entry + i / ROW_OCTETS * 4, p.chunk), slide);
  RowFragment planes;
  encode<!NARROW, true>(words, planes);
  BandUnit* units = reinterpret_cast<BandUnit*>(y) + i64(fragment) * Format::PLANES * 32 + lane;
#pragma unroll
  for (int i = 0; i < Format::PLANES; ++i)
    store_if<sizeof(BandUnit)>(true, i64(units + i * 32), planes[i]);
}
