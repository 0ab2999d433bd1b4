// A patch: a box of an array, halo included, that goes to shared memory once and serves every tap.
//
// It has four axes (the batch, then three spatial ones) and some chunks of channels. The cells of a
// chunk are numbered row-major. The offset of a cell in the array is the sum of a row's part and a
// column's part, which is where padding, boundaries, strides and dilation are settled.
#pragma once
#include "../geometry.cuh"
#include "block.cuh"

// Cell `run * length + i` of the axis holds element `origin + run * run_step + i * step`.
// A strided correlation keeps one run for each residue of the stride, so that neighbouring
// outputs always read neighbouring cells.
struct PatchAxis {
  Divisor cells, length;
  Count run_step, step, size;
  i64 stride;  // in bytes, as are all offsets here
};

// A divisor for numbers as small as a cell's: ceil(2^31 / value) divides them with no correction.
struct SmallDivisor {
  Count value;
  i64 reciprocal;
};

DEVICE int take(int& number, const SmallDivisor& base) {
  int quotient = __umulhi(2 * number, u32(base.reciprocal));
  int digit = number - quotient * int(base.value);
  number = quotient;
  return digit;
}

struct Patch {
  PatchAxis axis[4];
  Count rows, cells;           // in one chunk
  SmallDivisor chunks, pitch;  // each chunk starts `pitch` cells after the last
  SmallDivisor loads;          // that bring one row of one channel
  i64 channel_stride;

  DEVICE int columns() const { return axis[3].cells.value; }
};

// The offset of a cell that holds zero. An address plus one or two of these is negative.
constexpr i64 NOWHERE = -(1LL << 62);
DEVICE bool exists(i64 offset) { return int(offset >> 32) > int(NOWHERE >> 33); }

// The part of a cell's offset that axes FIRST to LAST give. It takes their digits from `cell`.
template <int FIRST, int LAST, bool RUNS, bool EXTENDS>
DEVICE i64 offset_of(const Patch& patch, const Index (&origin)[4], int boundary, int& cell) {
  i64 offset = 0;
  bool inside = true;
#pragma unroll
  for (int a = LAST; a >= FIRST; --a) {
    const PatchAxis& axis = patch.axis[a];
    int along = take(cell, axis.cells);
    Index index = origin[a];
    if (RUNS && a > 0) {
      int run = along;
      along = take(run, axis.length);
      index += run * axis.run_step;
    }
    index += a > 0 ? along * axis.step : along;
    if (EXTENDS && a > 0) index = source_of(boundary, axis.size, index);
    inside &= within(index, axis.size);
    offset += u64(index) * axis.stride;
  }
  return inside ? offset : NOWHERE;
}
