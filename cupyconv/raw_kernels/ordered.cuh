// The sums of scipy.ndimage, rounding for rounding. An integer result is a float64 sum that is then
// truncated, so its last bit matters. Compiled in: ORDER, and LINE_AXIS for NDIMAGE_1D.
#pragma once
#include "numbers.cuh"

// In the order of options.Order. NDIMAGE takes the taps in row-major order, and NDIMAGE_1D is
// line_sums().
enum Order { ANY_ORDER, NDIMAGE, NDIMAGE_1D };

constexpr double EPSILON = 0x1p-52;

// Never fused into one instruction.
DEVICE void add_in_order(double& sum, double input, double weight) {
  sum += __dmul_rn(input, weight);
}

// NDIMAGE skips tiny weights, and NaN.
DEVICE double kept(double weight) { return fabs(weight) > EPSILON ? weight : 0; }

// 1 if an odd filter is its own mirror image, -1 if it is the negative of that, and otherwise 0.
template <class Count, class Weights>
DEVICE int symmetry_of(Count taps, Weights weight) {
  bool even = taps % 2, odd = taps % 2;
  for (Count t = 0; t < taps / 2 && (even || odd); ++t) {
    double near = weight(t), far = weight(taps - 1 - t);
    even &= !(fabs(far - near) > EPSILON), odd &= !(fabs(far + near) > EPSILON);
  }
  return even ? 1 : odd ? -1 : 0;
}

// N sums at once, of `input(output, tap)`. With a symmetry, the inputs of mirrored taps are
// combined before they are weighted.
template <int N, int UNROLL, class Count, class Weights, class Inputs>
DEVICE void line_sums(double* sums, Count taps, int symmetry, Weights weight, Inputs input) {
  Count first = symmetry ? taps / 2 : taps - 1;
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = __dmul_rn(input(i, first), weight(first));
#pragma unroll(UNROLL)
  for (Count t = 0; t < first; ++t)
#pragma unroll
    for (int i = 0; i < N; ++i) {
      double value = input(i, t);
      if (symmetry) value += symmetry * input(i, taps - 1 - t);  // exact, even if it is fused
      add_in_order(sums[i], value, weight(t));
    }
}
