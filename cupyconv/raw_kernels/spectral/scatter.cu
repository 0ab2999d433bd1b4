// Writes the result (y) from the tiles of sums (x). A thread has SPOTS outputs of CHUNK filters,
// and finds the tile cell of each. An output that no tap reaches has none, and a sum of zero.
#include "spectral/tiles.cuh"

KERNEL(fft_scatter, THREADS) {
  Index sample = Index(blockIdx.x) * THREADS + int(threadIdx.x);
  if (sample >= p.jobs) return;
  Index group = GROUPS_FASTEST ? take(sample, p.groups) : 0;
  Index spot = take(sample, p.spots), filter = take(sample, p.chunks) * CHUNK;
  if (!GROUPS_FASTEST) group = take(sample, p.groups);
  int count = smaller<Index>(p.filters.value - filter, CHUNK);

  Value sums[SPOTS][CHUNK];
  i64 y_at[SPOTS];
  bool exists[SPOTS];
#pragma unroll
  for (int s = 0; s < SPOTS; ++s) {
    Index rest = spot + s * p.spots.value, output[RANK];
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) output[a] = take(rest, p.lattice[a].outputs);
    bool reached = exists[s] = rest == 0;
    Index row = sample, column = 0, cell = 0;
    y_at[s] = p.y.at(sample, group, filter);
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Lattice& l = p.lattice[a];
      Index place = output[a];
      y_at[s] += place * l.axis.y_stride;
      if (UPSAMPLED) {
        Taps taps = taps_of<true>(l.axis, place);
        reached &= taps.count > 0;
        place = reached ? taps.input - l.x_start : 0;
        column = reached ? column * l.tap_phases.value + taps.first : 0;
      }
      if (PHASED) {
        Index phase = take(place, l.phase_step);
        reached &= phase < l.phases.value;
        row = reached ? row * l.phases.value + phase : 0;
      }
      cell = cell * l.pitch.value + take(place, l.tile);
      row = row * l.tiles.value + place;
    }
    i64 pair =
        i64(data_bundle(p, group, row)) * p.columns.value + column * p.filters.value + filter;
#pragma unroll
    for (int c = 0; c < CHUNK; ++c)
      sums[s][c] = load(advance(x + pair * p.cells + cell, p.cells, c), reached && c < count);
  }
#pragma unroll
  for (int c = 0; c < CHUNK; ++c) {
    if (c >= count) break;
    Value offset = bias_at(bias, p.bias.at(0, group, filter + c));
#pragma unroll
    for (int s = 0; s < SPOTS; ++s)
      if (exists[s]) write(advance(y + y_at[s], p.y.channel, c), sums[s][c] + offset, p.scalars);
  }
}
