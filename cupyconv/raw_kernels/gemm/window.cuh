// Keeps float32 within the range in which TwoHalves is accurate.
//
// An operand is multiplied by a power of two, its *scale*. Each value must then be zero, or lie in
// the window from 2^-16 to 2^15, where the error of any product is under 6e-6.
#pragma once
#include "../formats.cuh"

constexpr bool SCALES = same<Format, TwoHalves>;

// The largest and the least non-zero magnitude of some values, as bits that compare as integers.
// NaN and infinity count as the largest.
struct alignas(8) Range {
  u32 largest = 0, below_least = ~0u;

  DEVICE void add(float value) {
    u32 bits = __float_as_uint(value);
    largest = larger(largest, bits + bits), below_least = smaller(below_least, bits + bits - 1);
  }

  DEVICE void add(Range other) {
    largest = larger(largest, other.largest), below_least = smaller(below_least, other.below_least);
  }

  DEVICE Range of_warp() const { return {largest_in_warp(largest), ~largest_in_warp(~below_least)}; }

  DEVICE bool is_zero() const { return largest == 0; }
  DEVICE bool is_finite() const { return top() < 128; }

  // The exponent of the scale that puts the largest value `headroom` powers of two below the top.
  DEVICE int exponent(int headroom) const { return smaller(14 - headroom - top(), 126); }

  // Values that all crowd at the window's lower end would have that worst error throughout.
  DEVICE bool fits(int exponent) const {
    int bottom = int((below_least + 1) >> 24) - 127;
    bool normal = is_finite() && bottom > -127;
    return is_zero() || (normal && u32(top() + exponent) <= 14 && bottom + exponent >= -16);
  }

 private:
  DEVICE int top() const { return int(largest >> 24) - 127; }
};

DEVICE float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }
