// The sum over terms, as one complex matrix product for each group and frequency, on plain units.
// A lane has one frequency, so every access is coalesced and nothing is transposed. A warp owns
// ROWS x COLUMNS sums, and a block's warps share their operands through L1.
// A sum of more than CHAIN terms (LONG_SUM) goes on in a compensated one.
#include "spectral/spectra.cuh"

KERNEL(fft_product, THREADS, LONG_SUM ? 1 : 2) {
  Index group = Index(blockIdx.x) * (THREADS / 32) + int(threadIdx.x / 32);
  Index row = group % ROW_WARPS;
  group /= ROW_WARPS;
  Index column = take(group, p.column_parts) * COLUMNS;
  row = (row + take(group, p.row_parts) * ROW_WARPS) * ROWS;
  Index frequency = take(group, p.spots) * 32 + int(threadIdx.x % 32);
  if (group >= p.groups || frequency >= p.pitch || row >= p.rows) return;

  Index data_at[ROWS], filter_at[COLUMNS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) data_at[r] = p.data_at(group, row + r);
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) filter_at[c] = p.filter_at(group, column + c);

  const Spectrum *data_term = x + frequency, *filter_term = w + frequency;
  Spectrum sums[ROWS][COLUMNS];
  AccurateSum<Spectrum> totals[ROWS][COLUMNS];
  Index left = p.terms;
  do {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] = {};
#pragma unroll(LONG_SUM ? 8 : 4)
    for (int step = smaller<Index>(left, CHAIN); step > 0; --step) {
      Spectrum data[ROWS], filter[COLUMNS];
      data_term = (const Spectrum*)opaque(i64(data_term));
      filter_term = (const Spectrum*)opaque(i64(filter_term));
#pragma unroll
      for (int r = 0; r < ROWS; ++r) data[r] = load(data_term + data_at[r]);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) filter[c] = load(filter_term + filter_at[c]);
      data_term += p.pitch, filter_term += p.pitch;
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

#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) {
    int r = i / COLUMNS, c = i % COLUMNS;
    if (row + r < p.rows && column + c < p.columns)
      y[p.sum_at(group, row + r, column + c) + frequency] =
          LONG_SUM ? totals[r][c].value() : sums[r][c];
  }
}
