// Undoes, in the tiles of sums (y), what gather.cu and rescale.cu did to protect the transforms.
// It scales back, and adds the non-finite terms to exactly the outputs that they belong to. The
// marks (bias) let it skip the finite taps 32 at a time. On ordinary data it leaves at once.
#include "spectral/tiles.cuh"

// 32 bits of a bundle's mask, from this cell on.
DEVICE u32 bits_from(const Params& p, const Marks* marks, Index cell) {
  if (!marks->nonfinite || cell >= p.cells) return 0;
  const u32* words = marks->bits + cell / 32;
  return (u64(words[1]) << 32 | words[0]) >> cell % 32;
}

template <class T>
DEVICE bool is_settled(T sum) {
  if constexpr (is_complex<T>) return sum.re != sum.re && sum.im != sum.im;
  else return sum != sum;
}

// Adds the non-finite products of one cell of the data tiles and one of the filter tiles.
DEVICE Value add_tap(const Params& p, const Corner& origin, const X* x, const W* w,
                     const Index* input, const Index* tap, Value sum) {
  for (Index segment = 0; segment * p.channels.value < p.terms; ++segment) {
    Corner corner = origin;
    corner.add_segment(p, segment);
    i64 x_at, w_at;
    if (!corner.find<false>(p, input, x_at) || !corner.find<true>(p, tap, w_at)) continue;
    for (Index c = 0; c < p.channels.value; ++c) {
      Value a = conjugate_if<CONJUGATE_X>(convert<Value>(x[x_at + c * p.x.channel]));
      Value b = conjugate_if<CONJUGATE_W>(convert<Value>(w[w_at + c * p.w.channel]));
      if (larger(exponent_of(a), exponent_of(b)) == NONFINITE) sum = sum + a * b;
      if (is_settled(sum)) return sum;
    }
  }
  return sum;
}

DEVICE Value add_nonfinite(const Params& p, const Marks* data, const Marks* filter,
                           const Corner& origin, const X* x, const W* w, const Index* output,
                           Value sum) {
  Index tap[RANK] = {}, input[RANK];
  while (tap[0] < p.lattice[0].box) {
    Index tap_cell = 0, input_cell = 0;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      input[a] = output[a] + tap[a];
      tap_cell = tap_cell * p.lattice[a].pitch.value + tap[a];
      input_cell = input_cell * p.lattice[a].pitch.value + input[a];
    }
    // Bits that belong to a neighbouring row do no harm: add_tap looks at the values themselves.
    Index first = tap[RANK - 1];
    for (u32 bits = bits_from(p, data, input_cell) | bits_from(p, filter, tap_cell); bits;
         bits &= bits - 1) {
      tap[RANK - 1] = first + __ffs(bits) - 1, input[RANK - 1] = output[RANK - 1] + tap[RANK - 1];
      sum = add_tap(p, origin, x, w, input, tap, sum);
      if (is_settled(sum)) return sum;
    }
    tap[RANK - 1] = first + 32;
#pragma unroll
    for (int a = RANK - 1; a > 0; --a)
      if (tap[a] >= p.lattice[a].box) tap[a] = 0, ++tap[a - 1];
  }
  return sum;
}

KERNEL(fft_repair, THREADS) {
  if (!bias[0]) return;
  for (Index job = blockIdx.x; job < p.jobs; job += p.spots.value) {
    Index pair = job, cell = take(pair, p.parts) * THREADS + int(threadIdx.x);
    Index group = pair, column = take(group, p.columns), row = take(group, p.rows);
    const Marks* data = marks_of(p, bias, data_bundle(p, group, row));
    const Marks* filter = marks_of(p, bias, filter_bundle(p, group, column));
    int excess = excess_of(data) + excess_of(filter);
    bool nonfinite = data->nonfinite || filter->nonfinite, wanted = excess || nonfinite;
    Index output[RANK];
    split_cell(p, cell, output);
#pragma unroll
    for (int a = 0; a < RANK; ++a) wanted &= output[a] < p.lattice[a].tile.value;
    if (!wanted) continue;

    Y* at = y + i64(pair) * p.cells + cell;
    Value sum = times_power_of_two(*at, excess);
    if (nonfinite) {
      Corner origin;
      const X* sample = x + p.x.at(origin.add_row(p, row), group, 0);
      const W* weights = w + p.w.at(origin.add_column(p, column), group, 0);
      sum = add_nonfinite(p, data, filter, origin, sample, weights, output, sum);
    }
    *at = sum;
  }
}
