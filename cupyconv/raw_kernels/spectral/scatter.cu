// Writes the result (y) from the tiles of sums (x) that cuFFT has transformed back, and undoes
// their scaling. A thread has SPOTS outputs of CHUNK filters, and finds the tile cell of each.
// An output that no tap reaches has none, and a sum of zero.
#include "spectral/notes.cuh"

struct Lattice {
  Axis axis;
  Divisor outputs, phase_step, tile;
  Count phases, tap_phases, tiles, pitch, x_start;
};

struct Params {
  Scalars scalars;
  Count jobs, filters, columns, cells, transformed;  // `cells` is the distance between tiles
  Divisor groups, spots, chunks;
  View y, bias;
  Lattice lattice[RANK];
};

NOTED_KERNEL(fft_scatter, THREADS) {
  Index sample = Index(blockIdx.x) * THREADS + int(threadIdx.x);
  if (sample >= p.jobs) return;
  Index group = GROUPS_FASTEST ? take(sample, p.groups) : 0;
  Index spot = take(sample, p.spots), filter = take(sample, p.chunks) * CHUNK;
  if (!GROUPS_FASTEST) group = take(sample, p.groups);
  int count = smaller<Index>(p.filters - filter, CHUNK);

  Value sums[SPOTS][CHUNK];
  int excess[SPOTS][CHUNK];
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
        column = reached ? column * l.tap_phases + taps.first : 0;
      }
      if (PHASED) {
        Index phase = take(place, l.phase_step);
        reached &= phase < l.phases;
        row = reached ? row * l.phases + phase : 0;
      }
      cell = cell * l.pitch + take(place, l.tile);
      row = row * l.tiles + place;
    }
    column = column * p.filters + filter;
    Index bundle = row * p.groups.value + group;
    const X* first = x + (i64(bundle) * p.columns + column) * p.cells + cell;
    int data_excess = excess_of(load(x_notes + bundle, reached));
#pragma unroll
    for (int c = 0; c < CHUNK; ++c) {
      const u32* note = w_notes + group * p.columns + column + c;
      sums[s][c] = load(advance(first, p.cells, c), reached && c < count);
      excess[s][c] = data_excess + excess_of(load(note, reached && c < count));
    }
  }
  Real share = 1 / Real(Index(p.transformed));
#pragma unroll
  for (int c = 0; c < CHUNK; ++c) {
    if (c >= count) break;
    Value offset = bias_at(bias, p.bias.at(0, group, filter + c));
#pragma unroll
    for (int s = 0; s < SPOTS; ++s) {
      Value sum = times_power_of_two(sums[s][c] * share, excess[s][c]);
      if (exists[s]) write(advance(y + y_at[s], p.y.channel, c), sum + offset, p.scalars);
    }
  }
}
