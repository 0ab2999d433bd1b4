// Index arithmetic that every kernel shares. parameters.py fills these records, field by field.
#pragma once
#include "numbers.cuh"

// A run-time divisor, with floor((2^32 - 1) / value) so that dividing is a multiplication.
struct Divisor { i64 value, reciprocal; };

// Removes the lowest digit from a non-negative mixed-radix number, and returns the digit.
DEVICE int take(int& number, const Divisor& base) {
  int quotient = __umulhi(number, u32(base.reciprocal));  // right, or one too small
  int digit = number - quotient * int(base.value);
  if (digit >= int(base.value)) quotient += 1, digit -= int(base.value);
  number = quotient;
  return digit;
}

DEVICE i64 take(i64& number, const Divisor& base) {
  if ((number | base.value) >> 31 == 0) {
    int narrow = int(number), digit = take(narrow, base);
    number = narrow;
    return digit;
  }
  i64 quotient = u64(number) / u64(base.value), digit = number - quotient * base.value;
  number = quotient;
  return digit;
}

template <class T> DEVICE T operator/(T number, const Divisor& base) { return take(number, base), number; }
template <class T> DEVICE T operator%(T number, const Divisor& base) { return take(number, base); }

// Where an array starts, and its strides, in elements. `outer` is a sample, or a filter.
struct View {
  i64 offset, outer, group, channel;

  DEVICE i64 at(i64 outer_index, i64 group_index, i64 channel_index) const {
    return offset + outer_index * outer + group_index * group + channel_index * channel;
  }
};

// One spatial axis of a correlation: output o and tap t meet input
//   (o * stride + t * dilation - before) / up,   where that is a whole number.
// up > 1 is an input gradient. Only the taps that meet an input are ever visited.
struct Axis {
  i64 inputs, outputs, taps, stride;
  i64 lead, remainder;           // before = lead * up - remainder
  Divisor up, common, tap_step;  // common = gcd(up, dilation); tap_step = up / common
  i64 input_step;                // dilation / common
  i64 inverse;                   // -1 / input_step, modulo tap_step
  i64 x_stride, w_stride, y_stride;
};

// The taps of one output: tap first + u * tap_step meets input + u * input_step, for u < count.
struct Taps { i64 first, count, input; };

template <bool UPSAMPLES>
DEVICE Taps taps_of(const Axis& axis, i64 output) {
  i64 start = output * axis.stride + axis.remainder;
  if (!UPSAMPLES) return {0, axis.taps, start - axis.lead};
  i64 reduced = start;
  bool reached = take(reduced, axis.common) == 0;
  i64 first = reduced % axis.tap_step * axis.inverse % axis.tap_step;
  i64 count = reached ? (axis.taps - first + axis.tap_step.value - 1) / axis.tap_step : 0;
  return {first, count, (reduced + first * axis.input_step) / axis.tap_step - axis.lead};
}

// In the order of options.BOUNDARIES.
enum Boundary { CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP };

// An axis that is extended by reflection or wrapping repeats after this many cells...
DEVICE i64 period_of(i64 boundary, i64 size) {
  if (boundary == REFLECT) return size > 1 ? 2 * size - 2 : 1;
  return boundary == SYMMETRIC ? 2 * size : size;
}

// ...and within the first period, cell i has its mirror image here.
DEVICE i64 mirror_of(i64 boundary, i64 size, i64 index) {
  return 2 * size - (boundary == REFLECT ? 2 : 1) - index;
}

DEVICE i64 floor_modulo(i64 number, i64 period) {
  i64 remainder = number % period;
  return remainder < 0 ? remainder + period : remainder;
}

// The cell that `index` reads on an extended axis; -1 stands for a zero.
DEVICE i64 source_of(i64 boundary, i64 size, i64 index) {
  if (u64(index) < u64(size)) return index;
  if (boundary == CONSTANT) return -1;
  if (boundary == EDGE) return index < 0 ? 0 : size - 1;
  index = floor_modulo(index, period_of(boundary, size));
  return index < size ? index : mirror_of(boundary, size, index);
}
