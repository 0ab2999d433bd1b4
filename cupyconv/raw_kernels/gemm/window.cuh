// Keeps float32 within the range in which TwoHalves is accurate.
//
// An operand is multiplied by a power of two, its *scale*. Each value must then be zero, or lie in
// the window from 2^-16 to 2^15, where the error of any product is under 6e-6.
#pragma once
#include "../formats.cuh"

constexpr bool SCALES = same<Format, TwoHalves>;

// The largest and the least non-zero magnitude of some values. It keeps their top sixteen bits,
// which compare as integers, for two values at a time. NaN and infinity count as the largest.
struct alignas(8) Range {
  u32 largest = 0, below_least = ~0u;

  DEVICE void add(Range other) {
    largest = larger_of_pairs(largest, other.largest);
    below_least = smaller_of_pairs(below_least, other.below_least);
  }

  template <class T, int COUNT>
  DEVICE void add(const T (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      u32 tops = __byte_perm(__float_as_uint(values[i]), __float_as_uint(values[i + 1]), 0x7632);
      add(Range{tops & 0x7fff7fff, sum_of_pairs(tops & 0x7fff7fff, ~0u)});
    }
  }

  // Only a range that has been through this can be asked about its values.
  DEVICE Range of_warp() const {
    Range both = *this;
    both.add(Range{largest << 16, below_least << 16});
    return {largest_in_warp(both.largest >> 16) * 0x10001,
            ~(largest_in_warp(~both.below_least >> 16) * 0x10001)};
  }

  DEVICE bool is_zero() const { return largest == 0; }

  // The exponent of the scale that puts the largest value `headroom` powers of two below the top.
  DEVICE int exponent(int headroom) const { return smaller(14 - headroom - top(), 126); }

  // Values that all crowd at the window's lower end would have that worst error throughout.
  DEVICE bool fits(int exponent) const {
    int bottom = int(((below_least >> 16) + 1) >> 7) - 127;
    bool normal = top() < 128 && bottom > -127;
    return is_zero() || (normal && u32(top() + exponent) <= 14 && bottom + exponent >= -16);
  }

 private:
  DEVICE int top() const { return int(largest >> 23) - 127; }
};

DEVICE float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }
