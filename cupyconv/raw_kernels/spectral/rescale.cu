// Brings the bundles (y) whose values are very large or small into range, by a power of two, and
// says in the marks (bias) whether repair.cu has work. On ordinary data it leaves at once.
#include "spectral/tiles.cuh"

KERNEL(fft_rescale, THREADS) {
  Index bundle = blockIdx.x, part = take(bundle, p.parts);
  const Marks* marks = marks_of(p, bias, bundle);
  int excess = excess_of(marks);
  if (part == 0 && threadIdx.x == 0 && (excess || marks->nonfinite)) *const_cast<u32*>(bias) = 1;
  if (!excess) return;
  i64 cells = i64(p.terms) * p.cells;
  Y* tiles = y + bundle * cells;
  for (i64 i = i64(part) * THREADS + threadIdx.x; i < cells; i += p.parts.value * THREADS)
    tiles[i] = times_power_of_two(tiles[i], -excess);
}
