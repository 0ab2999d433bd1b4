// What the two pooling kernels share. A pass reduces cells of x to cells of y, on any strides.
// Forward, x is the input and a cell of y reduces one window. In a gradient, x is dy and a cell of
// y gathers from the windows that cover it, so nothing is scattered and the bits repeat.
#pragma once
#include "geometry.cuh"
#include "output.cuh"

// In the order of passes.Reduction. ARGMAX writes a code for each window, which says where its
// maximum is. ROUTE, the gradient of MAX, reads those codes from w. SPREAD is the gradient of SUM.
enum Reduction { MAX, ARGMAX, SUM, SPREAD, ROUTE };
constexpr bool COMPARES = REDUCTION == MAX || REDUCTION == ARGMAX;
constexpr bool GRADIENT = REDUCTION == SPREAD || REDUCTION == ROUTE;

// In the order of passes.Average. WHOLE means that no window is cut short.
enum Average { NO_AVERAGE, WHOLE, COUNTED };

using Number = NUMBER_TYPE;  // what is compared, or summed

struct Cell {
  Number value;
  u32 code;
};

struct Line {
  Divisor jobs;            // how many threads share this axis of y
  Count sources, targets;  // the sizes of x and y
  Count window, before;
  Divisor stride;
  Count low, high;  // an average counts the cells of its window that lie in [low, high)
  i64 x_stride, w_stride, y_stride;
};

struct Params {
  Scalars scalars;
  Count jobs;
  Line line[RANK];  // slowest first; the batch and the channels are axes with a window of 1
};

// Whether a later cell of a window displaces the best so far. The last NaN wins, as in PyTorch.
template <class T>
DEVICE bool beats(T later, T best) {
  return later > best || later != later;
}

// The divisor of window `index`. It is 1 for a window past the end, which holds zeros.
DEVICE RealOf<Number> cells_counted(const Line& line, Index index) {
  Index start = index * line.stride.value - line.before;
  return larger<Index>(
      smaller<Index>(start + line.window, line.high) - larger<Index>(start, line.low), 1);
}
