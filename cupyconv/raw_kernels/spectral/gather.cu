// Copies x, or w if FILTERS, into its bundles of tiles (y), with padding, and marks them (bias).
// A non-finite value is stored as zero. A block stays within one bundle. A thread copies SPOTS
// cells of CHUNK channels, so that its index arithmetic is shared and its loads overlap.
#include "spectral/tiles.cuh"

KERNEL(fft_gather, THREADS) {
  // Neighbouring blocks take different bundles, which may be neighbours in x's memory.
  Index part = blockIdx.x, line = take(part, p.parts), group = line;
  Index job = part * THREADS + int(threadIdx.x);
  Corner corner;
  Index bundle = FILTERS ? filter_bundle(p, 0, line) : line;
  Index outer = FILTERS ? corner.add_column(p, take(group, p.columns))
                        : corner.add_row(p, take(group, p.rows));
  Marks* marks = marks_of(p, bias, bundle);
  u32 peak = 0;
  if (job < p.jobs) {
    Index spot = take(job, p.spots), channel = take(job, p.chunks) * CHUNK;
    corner.add_segment(p, job);
    const View& view = FILTERS ? p.w : p.x;
    const X* source = x + view.at(outer, group, channel);
    Y* tile = y + (i64(bundle) * p.terms + job * p.channels.value + channel) * p.cells;
    int count = smaller<Index>(p.channels.value - channel, CHUNK);

    X elements[SPOTS][CHUNK];
#pragma unroll
    for (int s = 0; s < SPOTS; ++s) {
      Index cell[RANK];
      i64 offset;
      split_cell(p, spot + s * p.spots.value, cell);
      bool present = corner.find<FILTERS>(p, cell, offset);
#pragma unroll
      for (int c = 0; c < CHUNK; ++c)
        elements[s][c] = load(advance(source + offset, view.channel, c), present && c < count);
    }
#pragma unroll
    for (int s = 0; s < SPOTS; ++s) {
      Index cell = spot + s * p.spots.value;
      bool nonfinite = false;
#pragma unroll
      for (int c = 0; c < CHUNK; ++c) {
        // The product conjugates the filter's spectrum, which alone would conjugate its taps too.
        Value value =
            conjugate_if<FILTERS ? !CONJUGATE_W : CONJUGATE_X>(convert<Value>(elements[s][c]));
        u32 exponent = exponent_of(value);
        if (exponent == NONFINITE) nonfinite = true, value = {}, exponent = 0;
        peak = larger(peak, exponent);
        if (c < count && cell < p.cells) *advance(tile + cell, p.cells, c) = value;
      }
      if (nonfinite) atomicOr(&marks->bits[cell / 32], 1u << cell % 32), marks->nonfinite = 1;
    }
  }

  __shared__ u32 block_peak;
  if (threadIdx.x == 0) block_peak = 0;
  __syncthreads();
  atomicMax(&block_peak, peak);
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(&marks->exponent, block_peak);
}
