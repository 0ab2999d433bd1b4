// Turns sums that wait in scratch (x) into the result (y), usually one output a thread.
// It adds the partial sums of a split reduction in a fixed order, so that the bits repeat. Where
// they are many and the outputs few, LANES threads share an output.
// It also adds each padding cell of an input gradient to the cell that it copied, along the
// dimensions whose bits are set in PADDED; or, if EXTENDS, it makes such padding.
// With one split it is a copy between any two layouts and types, and with none a fill.
#include "geometry.cuh"
#include "output.cuh"

struct Dimension {
  Divisor size;
  Count before, after;  // padding cells: around the `size` in x, or if EXTENDS among them
  i64 x_stride, y_stride, bias_stride;
};

struct Params {
  Scalars scalars;
  Count outputs, splits;
  i64 split_stride, x_offset, y_offset, boundary;
  Dimension dimension[DIMENSIONS];  // slowest first
};

constexpr int OUTPUTS = THREADS / LANES;  // of a block

template <int D>
DEVICE void add_cells(const Params& p, const Index* index, const X* x, AccurateSum<Value>& sum) {
  if constexpr (D == DIMENSIONS) {
#pragma unroll(PADDED ? 1 : 8)
    for (Index split = LANES > 1 ? threadIdx.x / OUTPUTS : 0; split < p.splits; split += LANES)
      sum.add(convert<Value>(x[split * p.split_stride]));
  } else if constexpr (!(PADDED >> D & 1)) {
    add_cells<D + 1>(p, index, x + index[D] * p.dimension[D].x_stride, sum);
  } else if constexpr (EXTENDS) {
    const Dimension& d = p.dimension[D];
    Index size = d.size.value - d.before - d.after, cell = index[D] - d.before;
    if (p.boundary != CONSTANT) cell = source_of(p.boundary, size, cell);
    if (within(cell, size)) add_cells<D + 1>(p, index, x + cell * d.x_stride, sum);
  } else {
    const Dimension& d = p.dimension[D];
    Index size = d.size.value, i = index[D], margin = d.before > d.after ? d.before : d.after;
    // The cells that stand for i form one arithmetic progression, or two with a mirror image.
    Index first = i + d.before, end = first + 1, period = 1, mirrored = -1;
    if (p.boundary == EDGE) {
      if (i == 0) first = 0;
      if (i == size - 1) end += d.after;
    } else if (p.boundary != CONSTANT && (i <= margin || size - 1 - i <= margin)) {
      Index mirror = mirror_of(p.boundary, size, i);
      period = period_of(p.boundary, size), end = d.before + size + d.after;
      first = floor_modulo(first, period);
      if (p.boundary != WRAP && mirror >= size && mirror < period)
        mirrored = floor_modulo(mirror + d.before, period);
    }
#pragma unroll 1
    for (Index cell = first; cell >= 0;) {
      if (cell < end) add_cells<D + 1>(p, index, advance(x, d.x_stride, cell), sum);
      cell += period;
      if (cell >= end) cell = mirrored, mirrored = -1;
    }
  }
}

KERNEL(finish_sums, THREADS) {
  int lane = LANES > 1 ? threadIdx.x / OUTPUTS : 0;
  Index output = Index(blockIdx.x) * OUTPUTS + int(threadIdx.x % OUTPUTS);
  bool active = output < p.outputs;
  Index index[DIMENSIONS];
  i64 y_at = p.y_offset, bias_offset = 0;
#pragma unroll
  for (int d = DIMENSIONS - 1; d >= 0; --d) {
    index[d] = take(output, p.dimension[d].size);
    y_at += index[d] * p.dimension[d].y_stride;
    bias_offset += index[d] * p.dimension[d].bias_stride;
  }
  AccurateSum<Value> sum;
  if (active) add_cells<0>(p, index, x + p.x_offset, sum);
  auto add = [](Value a, Value b) { return a + b; };
  Value total = merge_lanes<THREADS, OUTPUTS>(sum.value(), lane, LANES, add);
  if (active && lane == 0) write(y + y_at, total + bias_at(bias, bias_offset), p.scalars);
}
