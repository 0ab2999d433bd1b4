// Turns sums that wait in scratch (x) into the result (y), one output a thread.
// It adds the partial sums of a split reduction in a fixed order, so that the bits repeat.
// With FOLDED it also adds each padding cell of an input gradient to the cell that it copied.
#include "geometry.cuh"
#include "output.cuh"

struct Dimension {
  Divisor size;
  Count before, after;  // padding cells that scratch holds around the `size` real ones
  i64 x_stride, y_stride, bias_stride;
};

struct Params {
  Scalars scalars;
  Count outputs, splits;
  i64 split_stride, y_offset, boundary;
  Dimension dimension[DIMENSIONS];  // slowest first
};

template <int D>
DEVICE void add_cells(const Params& p, const Index* index, const X* x, AccurateSum<Value>& sum) {
  if constexpr (D == DIMENSIONS) {
#pragma unroll(FOLDED ? 1 : 8)
    for (Index split = 0; split < p.splits; ++split) sum.add(x[split * p.split_stride]);
  } else if constexpr (!FOLDED) {
    add_cells<D + 1>(p, index, x + index[D] * p.dimension[D].x_stride, sum);
  } else {
    const Dimension& d = p.dimension[D];
    Index size = d.size.value, i = index[D], mirror = mirror_of(p.boundary, size, i);
    bool interior =
        i > d.after && i > d.before && size - 1 - i > d.after && size - 1 - i > d.before;
    bool periodic = !interior && d.before + d.after > 0 && p.boundary != EDGE;
    Index period = periodic ? period_of(p.boundary, size) : 1;
    bool mirrored = periodic && p.boundary != WRAP && mirror >= size && mirror < period;
    // The cells that copy i form one arithmetic progression, or two.
#pragma unroll 1
    for (int image = 0; image <= mirrored; ++image) {
      Index cell = i == 0 ? 0 : i + d.before;
      if (periodic) cell = floor_modulo((image ? mirror : i) + d.before, period);
      Index end = d.before + (periodic || i == size - 1 ? size + d.after : i + 1);
#pragma unroll 1
      for (; cell < end; cell += period) add_cells<D + 1>(p, index, x + cell * d.x_stride, sum);
    }
  }
}

KERNEL(finish_sums, THREADS) {
  Index output = Index(blockIdx.x) * THREADS + int(threadIdx.x);
  if (output >= p.outputs) return;
  Index index[DIMENSIONS];
  i64 y_at = p.y_offset, bias_offset = 0;
#pragma unroll
  for (int d = DIMENSIONS - 1; d >= 0; --d) {
    index[d] = take(output, p.dimension[d].size);
    y_at += index[d] * p.dimension[d].y_stride;
    bias_offset += index[d] * p.dimension[d].bias_stride;
  }
  AccurateSum<Value> sum;
  add_cells<0>(p, index, x, sum);
  write(y + y_at, sum.value() + bias_at(bias, bias_offset), p.scalars);
}
