// Pooling along one axis, AXIS, with a window of any length.
// A job is one cell of y. LANES threads interleave along its window, and then merge.
#include "pool/reduction.cuh"

constexpr u32 NO_CODE = ~0u;  // of a lane that met no cell

DEVICE Cell merged(Cell a, Cell b) {
  if constexpr (COMPARES) {
    Cell early = a.code < b.code ? a : b, late = a.code < b.code ? b : a;
    return late.code != NO_CODE && beats(late.value, early.value) ? late : early;
  } else {
    return {Number(a.value + b.value), 0};
  }
}

KERNEL(pool_lines, THREADS) {
  int lane = threadIdx.x % LANES;
  Index job = Index(blockIdx.x) * (THREADS / LANES) + int(threadIdx.x / LANES);
  bool active = job < p.jobs;
  Index target = 0;
  i64 x_at = 0, w_at = 0, y_at = 0;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) {
    Index index = a ? take(job, p.line[a].jobs) : job;
    if (a == AXIS) target = index;
    else x_at += index * p.line[a].x_stride, w_at += index * p.line[a].w_stride;
    y_at += index * p.line[a].y_stride;
  }

  const Line& line = p.line[AXIS];
  Index start = target * line.stride.value - line.before, first = start, end = start + line.window;
  if (GRADIENT) {
    start = target + line.before;
    first = start < line.window ? 0 : (start - line.window) / line.stride + 1;
    end = start / line.stride + 1;
  }
  end = active ? smaller<Index>(end, line.sources) : 0;

  Cell cell = {Number{}, NO_CODE};
  AccurateSum<Number> sum;
  Index i = larger<Index>(first, 0) + lane;
  const X* source = advance(x + x_at, line.x_stride, i);
#pragma unroll(SHORT ? 1 : 4)
  for (; i < end; i += LANES, source = advance(source, line.x_stride, LANES)) {
    Number value = convert<Number>(*source);
    u32 tap = GRADIENT ? start - i * line.stride.value : i - start;
    if constexpr (COMPARES) {
      if (cell.code == NO_CODE || beats(value, cell.value)) cell = {value, tap};
    } else if constexpr (REDUCTION == ROUTE) {
      if (w[w_at + i * line.w_stride] == tap) sum.add(value);
    } else if constexpr (REDUCTION == SPREAD && AVERAGE != NO_AVERAGE) {
      sum.add(value / cells_counted(line, i));
    } else {
      sum.add(value);
    }
  }
  if (!COMPARES) cell.value = sum.value();

  cell = merge_lanes<THREADS>(cell, lane, LANES, merged);
  if (!active || lane > 0) return;
  if constexpr (REDUCTION == SUM && AVERAGE != NO_AVERAGE)
    cell.value = cell.value / cells_counted(line, target);
  y[y_at] = REDUCTION == ARGMAX ? convert<Y>(cell.code) : convert<Y>(cell.value);
}
