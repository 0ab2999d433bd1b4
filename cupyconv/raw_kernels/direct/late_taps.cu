// Shifts and adds the sums that late_taps.py leaves in x: one for each cell and tap of the last
// axis, last tap first. A thread finds the taps of one output, and adds them in ROWS rows.
#include "../geometry.cuh"
#include "../output.cuh"

struct Dimension {
  Divisor size;
  i64 x_stride, y_stride, bias_stride;
};

struct Params {
  Scalars scalars;
  Axis axis;
  Count rows;
  i64 y_offset, boundary;
  Dimension dimension[DIMENSIONS];  // fastest first; that of the rows counts ROWS at a time
};

KERNEL(late_taps, THREADS) {
  Index rest = Index(blockIdx.x) * THREADS + int(threadIdx.x), index[DIMENSIONS];
  i64 y_at = p.y_offset, bias_offset = 0;
#pragma unroll
  for (int d = 0; d < DIMENSIONS; ++d) {
    const Dimension& along = p.dimension[d];
    index[d] = take(rest, along.size) * (d == ROW_DIMENSION ? ROWS : 1);
    x += index[d] * along.x_stride;
    y_at += index[d] * along.y_stride, bias_offset += index[d] * along.bias_stride;
  }
  if (rest > 0) return;

  const Dimension& down = p.dimension[ROW_DIMENSION];
  Index rows = p.rows - index[ROW_DIMENSION];
  Taps taps = taps_of<UPSAMPLED>(p.axis, index[LAST_DIMENSION]);
  Value sums[ROWS] = {};
#pragma unroll
  for (int u = 0; u < MOST_TAPS; ++u) {
    Index cell = taps.input + u * p.axis.input_step, tap = taps.first + u * p.axis.tap_step.value;
    if (EXTENDED) cell = source_of(p.boundary, p.axis.inputs, cell);
    bool reached = u < taps.count && within(cell, p.axis.inputs);
    const X* from = x + (i64(cell) + 1) * p.axis.taps - 1 - tap;
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
      sums[r] = sums[r] + load(advance(from, down.x_stride, r), reached && r < rows);
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    if (r < rows)
      write(advance(y + y_at, down.y_stride, r),
            sums[r] + bias_at(bias, bias_offset + r * down.bias_stride), p.scalars);
}
