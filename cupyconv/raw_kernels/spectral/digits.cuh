// How a pass of transform.cu sees its points. passes.py chooses the digits, and explains them.
#pragma once
#include "spectral/butterflies.cuh"

// A point's position in a block is a mixed-radix number: these digits, and last a PASSIVE one that
// is not transformed. PACKED has a byte for each, the slowest lowest: its radix, plus 64 times its
// axis.
template <u64 PACKED, int PASSIVE>
struct Digits {
  static DEVICE constexpr int radix(int d) { return PACKED >> 8 * d & 63; }
  static DEVICE constexpr int axis(int d) { return PACKED >> 8 * d >> 6 & 3; }
  static DEVICE constexpr int count(int d = 0) { return radix(d) ? count(d + 1) : d; }
  // The points that differ only from digit d on.
  static DEVICE constexpr int span(int d = 0) {
    return radix(d) ? radix(d) * span(d + 1) : PASSIVE;
  }
  // The product of the radices on axis a, before digit d.
  static DEVICE constexpr int length(int a, int d = count()) {
    return d ? length(a, d - 1) * (axis(d - 1) == a ? radix(d - 1) : 1) : 1;
  }

  // The frequency that the digits of axis A before D hold, once they are transformed.
  template <int A, int D = count()>
  static DEVICE u32 frequency(u32 position) {
    if constexpr (D == 0) {
      return 0;
    } else {
      constexpr u32 SPAN = span(D), RADIX = radix(D - 1);
      constexpr u32 WEIGHT = axis(D - 1) == A ? length(A, D - 1) : 0;
      return frequency<A, D - 1>(position) + position / SPAN % RADIX * WEIGHT;
    }
  }

  // The cell on each axis, before any digit is transformed.
  static DEVICE void cells(u32 position, int* cell) {
    constexpr u32 LENGTHS[] = {length(0), length(1), length(2)};
    position /= PASSIVE;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) cell[a] = position % LENGTHS[a], position /= LENGTHS[a];
  }
};

// Of the other pass, a kernel is told only what `Shape.seen_by` leaves.
using Outer = Digits<OUTER_DIGITS, LANES>;
using Inner = Digits<INNER_DIGITS, STRIP>;
using Own = Either<IS_OUTER, Outer, Inner>;

constexpr int POINTS = Own::span(), LAST = Own::count() - 1;
constexpr bool FOLDED = !is_complex<Value>;

// The outer pass stores its last digit first, so that the threads that hold it are neighbours.
struct Chunk {
  Divisor butterflies;  // of that digit
  Count radix;
  Divisor trailing;  // points of the axes after the joint one

  DEVICE u32 joint_position(int stored) const {
    int butterfly = take(stored, butterflies);
    return (butterfly * int(radix) + stored) / trailing * LANES;
  }
};

// The thread that has butterfly `b` of digit D, and its RADIX points.
template <int D>
struct Stage {
  static constexpr int RADIX = Own::radix(D), AXIS = Own::axis(D), BUTTERFLIES = POINTS / RADIX;
  static constexpr int SPAN = Own::span(D + 1), OUTSIDE = IS_OUTER ? 1 : Outer::length(AXIS);
  using Kind = Butterfly<RADIX, OUTSIDE * Own::length(AXIS, D), FOLDED && AXIS == Outer::axis(0)>;

  u32 position;  // of the first point
  Point points[RADIX];

  DEVICE explicit Stage(u32 b) : position(D ? b / SPAN * (SPAN * RADIX) + b % SPAN : b) {}

  // An inner pass has the outer frequencies from `first_stored` on as its passive digit.
  DEVICE Kind butterfly(const Chunk& chunk, u32 first_stored) const {
    u32 k = Own::template frequency<AXIS, D>(position) * OUTSIDE;
    if constexpr (OUTSIDE > 1)
      k += Outer::frequency<AXIS>(chunk.joint_position(first_stored + position % STRIP));
    return Kind(k);
  }

  // Gaps after each run of the last digit and of the last two keep the stages off one bank.
  static DEVICE u32 padded(u32 at) {
    constexpr u32 RUN = Own::span(LAST), LONG_RUN = Own::span(LAST ? LAST - 1 : 0);
    return at + at / RUN * GAP + at / LONG_RUN * LONG_GAP;
  }
  DEVICE Point& in_shared(int r) const {
    return ((Point*)dynamic_shared())[padded(position) + r * padded(SPAN)];
  }
};
