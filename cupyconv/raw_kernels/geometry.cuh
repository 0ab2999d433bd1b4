// Index arithmetic that every kernel shares. parameters.py fills these records, field by field.
// Offsets always have 64 bits. Counts and coordinates are an Index, which has 32 where that is
// enough.
#pragma once
#include "numbers.cuh"

using Index = INDEX_TYPE;

// A field of a record that is read as an Index.
struct Count {
  i64 wide;
  DEVICE operator Index() const { return wide; }
};

DEVICE bool within(Index index, Index size) {
  return sizeof(Index) == 4 ? u32(index) < u32(size) : u64(index) < u64(size);
}

// A run-time divisor, with floor((2^32 - 1) / value) so that dividing is a multiplication.
struct Divisor {
  Count value;
  i64 reciprocal;
};

// Removes the lowest digit from a non-negative mixed-radix number, and returns the digit.
DEVICE int take(int& number, const Divisor& base) {
  int quotient = __umulhi(number, u32(base.reciprocal));  // right, or one too small
  int digit = number - quotient * int(base.value);
  if (digit >= int(base.value)) quotient += 1, digit -= int(base.value);
  number = quotient;
  return digit;
}

DEVICE i64 take(i64& number, const Divisor& base) {
  i64 quotient = u64(number) / u64(base.value.wide), digit = number - quotient * base.value.wide;
  number = quotient;
  return digit;
}

template <class T>
DEVICE T operator/(T number, const Divisor& base) {
  return take(number, base), number;
}
template <class T>
DEVICE T operator%(T number, const Divisor& base) {
  return take(number, base);
}

template <class T>
DEVICE T* plus_bytes(T* pointer, i64 bytes) {
  return (T*)((char*)pointer + bytes);
}

// pointer + stride * count. In bytes it takes two instructions, and in elements four.
template <class T>
DEVICE T* advance(T* pointer, i64 stride, i64 count) {
  return plus_bytes(pointer, opaque(stride * i64(sizeof(T))) * count);
}

// Reads an element that no thread writes, or zero if it is not `present`, without a branch.
template <class T>
DEVICE T load(const T* from, bool present = true) {
  u32 words[4];
  load_if<sizeof(T)>(present, i64(from), words);
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

template <class T>
DEVICE void store(T* to, T value, bool present = true) {
  u32 words[4] = {};
  memcpy(words, &value, sizeof(T));
  store_if<sizeof(T)>(present, i64(to), words);
}

// Where an array starts, and its strides, in elements. `outer` is a sample, or a filter.
struct View {
  i64 offset, outer, group, channel;

  DEVICE i64 at(Index outer_index, Index group_index, Index channel_index) const {
    return offset + outer_index * outer + group_index * group + channel_index * channel;
  }
};

// One spatial axis of a correlation: output o and tap t meet input
//   (o * stride + t * dilation - before) / up,   where that is a whole number.
// up > 1 is an input gradient. Only the taps that meet an input are ever visited.
struct Axis {
  Count inputs, taps, stride;
  Count lead, remainder;     // before = lead * up - remainder
  Divisor common, tap_step;  // common = gcd(up, dilation); tap_step = up / common
  Count input_step;          // dilation / common
  Count inverse;             // -1 / input_step, modulo tap_step
  i64 x_stride, w_stride, y_stride;
};

// The taps of one output: tap first + u * tap_step meets input + u * input_step, for u < count.
struct Taps {
  Index first, count, input;
};

template <bool UPSAMPLES>
DEVICE Taps taps_of(const Axis& axis, Index output) {
  Index start = output * axis.stride + axis.remainder;
  if (!UPSAMPLES) return {0, axis.taps, start - axis.lead};
  bool reached = take(start, axis.common) == 0;
  Index first = start % axis.tap_step * axis.inverse % axis.tap_step;
  Index count = reached ? (axis.taps - first + axis.tap_step.value - 1) / axis.tap_step : 0;
  return {first, count, (start + first * axis.input_step) / axis.tap_step - axis.lead};
}

// In the order of options.BOUNDARIES.
enum Boundary { CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP };

// What lies beyond the ends of x.
struct Edges {
  i64 boundary, fill_bytes[2];

  template <class T>
  DEVICE T fill() const {
    T value;
    memcpy(&value, fill_bytes, sizeof value);
    return value;
  }
};

// An axis that is extended by reflection or wrapping repeats after this many cells...
DEVICE Index period_of(int boundary, Index size) {
  if (boundary == REFLECT) return size > 1 ? 2 * size - 2 : 1;
  return boundary == SYMMETRIC ? 2 * size : size;
}

// ...and within the first period, cell i has its mirror image here.
DEVICE Index mirror_of(int boundary, Index size, Index index) {
  return 2 * size - (boundary == REFLECT ? 2 : 1) - index;
}

DEVICE Index floor_modulo(Index number, Index period) {
  if (within(number, period)) return number;
  Index remainder = number % period;
  return remainder < 0 ? remainder + period : remainder;
}

// The cell that `index` reads on an axis that is extended by something other than zeros.
DEVICE Index source_of(int boundary, Index size, Index index) {
  if (within(index, size)) return index;
  if (boundary == EDGE) return index < 0 ? 0 : size - 1;
  index = floor_modulo(index, period_of(boundary, size));
  return index < size ? index : mirror_of(boundary, size, index);
}
