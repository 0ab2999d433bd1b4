// The sum over channels, as one complex matrix product for each group and frequency, from the
// bundles' spectra (x) to the sums' (y). It also divides by the size of the transform.
// A lane has one frequency, so every access is coalesced and nothing is transposed. A warp owns
// ROWS x COLUMNS sums, and a block's warps share their operands through L1.
// A sum of more than CHAIN terms (LONG_SUM) goes on in a compensated one.
#include "spectral/tiles.cuh"

using Spectrum = Complex<Real>;

KERNEL(fft_product, THREADS, LONG_SUM ? 1 : 2) {
  Index group = Index(blockIdx.x) * (THREADS / 32) + int(threadIdx.x / 32);
  if (group >= p.jobs) return;
  Index row = group % ROW_WARPS;
  group /= ROW_WARPS;
  Index column = take(group, p.chunks) * COLUMNS;
  row = (row + take(group, p.parts) * ROW_WARPS) * ROWS;
  Index frequency = take(group, p.spots) * 32 + int(threadIdx.x % 32);
  Index pitch = is_complex<Value> ? p.cells : p.cells / 2;
  if (frequency >= pitch || row >= p.rows.value) return;

  // Rows and columns past the end repeat the last one, and are not written.
  Index bundle = p.terms * pitch, data_at[ROWS], filter_at[COLUMNS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    data_at[r] = data_bundle(p, group, smaller<Index>(row + r, p.rows.value - 1)) * bundle;
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c)
    filter_at[c] =
        filter_bundle(p, group, smaller<Index>(column + c, p.columns.value - 1)) * bundle;

  const Spectrum* term = (const Spectrum*)x + frequency;
  Spectrum sums[ROWS][COLUMNS];
  AccurateSum<Spectrum> totals[ROWS][COLUMNS];
  Index left = p.terms;
  do {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] = {};
#pragma unroll(LONG_SUM ? 8 : 4)
    for (int step = smaller<Index>(left, CHAIN); step > 0; --step) {
      Spectrum data[ROWS], filter[COLUMNS];
      term = (const Spectrum*)opaque(i64(term));
#pragma unroll
      for (int r = 0; r < ROWS; ++r) data[r] = load(term + data_at[r]);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) filter[c] = load(term + filter_at[c]);
      term += pitch;
#pragma unroll
      for (int i = 0; i < ROWS * COLUMNS; ++i) {
        Spectrum &sum = sums[i / COLUMNS][i % COLUMNS], a = data[i / COLUMNS],
                 b = filter[i % COLUMNS];
        sum.re += a.re * b.re, sum.im += a.im * b.re;
        sum.re += a.im * b.im, sum.im -= a.re * b.im;
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS && LONG_SUM; ++i)
      totals[i / COLUMNS][i % COLUMNS].add(sums[i / COLUMNS][i % COLUMNS]);
    left -= CHAIN;
  } while (LONG_SUM && left > 0);

  Real share = 1 / Real(Index(p.transformed));
  Spectrum* to = (Spectrum*)y + frequency;
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) {
    int r = i / COLUMNS, c = i % COLUMNS;
    if (row + r < p.rows.value && column + c < p.columns.value)
      to[(data_bundle(p, group, row + r) * p.columns.value + column + c) * pitch] =
          (LONG_SUM ? totals[r][c].value() : sums[r][c]) * share;
  }
}
