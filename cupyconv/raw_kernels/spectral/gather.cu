// Copies an operand (x) into the padded tiles (y) that cuFFT transforms, and takes notes.
// A block stays within one bundle. A thread copies SPOTS cells of CHUNK channels, so that its index
// arithmetic is shared and its loads overlap.
#include "spectral/tiles.cuh"

struct Params {
  Scalars scalars;
  Count jobs, notes, terms, cells;  // of a bundle; `cells` is the distance between tiles
  Divisor bundles, columns, spots, chunks, pitch[RANK];
  Geometry geometry;
  Side side;
};

NOTED_KERNEL(fft_gather, THREADS) {
  const Geometry& g = p.geometry;
  // Neighbouring blocks take different bundles, which may be neighbours in x's memory.
  Index part = blockIdx.x, bundle = take(part, p.bundles);
  Index row = bundle, column = take(row, p.columns), group = take(row, g.groups);
  Index job = part * THREADS + int(threadIdx.x);
  u32 note = 0;
  if (job < p.jobs) {
    Index spot = take(job, p.spots), channel = take(job, p.chunks) * CHUNK;
    Index term = job * g.channels.value + channel;
    Corner corner = Corner::of(p.side, Place(g, row, group, column, term));
    Y* tile = y + (i64(bundle) * p.terms + term) * p.cells;
    int count = smaller<Index>(g.channels.value - channel, CHUNK);

    X elements[SPOTS][CHUNK];
#pragma unroll
    for (int s = 0; s < SPOTS; ++s) {
      Index cell[RANK];
      i64 offset;
      split(spot + s * p.spots.value, p.pitch, cell);
      bool present = corner.find<EXTENDED>(p.side, cell, offset, g.boundary);
#pragma unroll
      for (int c = 0; c < CHUNK; ++c)
        elements[s][c] = load(advance(x + offset, p.side.channel, c), present && c < count);
    }
#pragma unroll
    for (int s = 0; s < SPOTS; ++s) {
      Index cell = spot + s * p.spots.value;
#pragma unroll
      for (int c = 0; c < CHUNK; ++c) {
        Value value = noted(conjugate_if<CONJUGATES>(convert<Value>(elements[s][c])), note);
        if (c < count && cell < p.cells) *advance(tile + cell, p.cells, c) = value;
      }
    }
  }
  note = merged_in_block(note);
  if (threadIdx.x == 0) x_notes[p.bundles.value + bundle * p.notes + part] = note;
}
