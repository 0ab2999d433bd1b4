// float32 as TwoHalves is the faster format, but it has little range; see ../window.cuh.
//
// Producers scale each stage as the last one suggests, and note its range as they go. If that does
// not fit, they stage it again with its own scale. What fits no scale they *mark* and leave out,
// and a second launch (REDOES) does just the marked work, as SplitFloat. Mostly that finds nothing
// to do.
#pragma once
#include "../window.cuh"
#include "ring.cuh"

// For a team that stages OPERANDS operands.
template <int OPERANDS>
class Scales {
 public:
  using Notes = Range[2][OPERANDS][STAGERS / 32];  // the team's warps may be a verdict apart
  enum Verdict { FITS, AGAIN, MARK };

  // The products have a further scale of 2^`other`.
  DEVICE Scales(Notes& notes, int team, int other) : notes(notes), team(team), other(other) {
    for (int& exponent : exponents) exponent = 8;
  }

  DEVICE float operator[](int operand) const { return power_of_two(exponents[operand]); }

  // Judges the stage of which this thread saw these ranges. If it fits, `factor` undoes the scales.
  DEVICE Verdict judge(const Range (&seen)[OPERANDS], float& factor) {
    turn ^= 1;
#pragma unroll
    for (int i = 0; i < OPERANDS; ++i) {
      Range range = seen[i].of_warp();
      if (lane_id() == 0) notes[turn][i][stager_id() / 32] = range;
    }
    sync_team(team);
    Range ranges[OPERANDS];
    bool fits = true, could_fit = true;
    int used = other, tight = other;
#pragma unroll
    for (int i = 0; i < OPERANDS; ++i) {
      ranges[i] = notes[turn][i][lane_id() % (STAGERS / 32)].of_warp();
      int own = ranges[i].is_zero() ? exponents[i] : ranges[i].exponent(0);
      fits &= ranges[i].fits(exponents[i]), could_fit &= ranges[i].fits(own);
      used += exponents[i], tight += own;
    }
    fits &= is_normal(used), could_fit &= is_normal(tight);
#pragma unroll
    for (int i = 0; i < OPERANDS; ++i)
      if (!ranges[i].is_zero() && could_fit) exponents[i] = ranges[i].exponent(fits ? HEADROOM : 0);
    factor = fits ? power_of_two(-used) : 0;
    return fits ? FITS : could_fit ? AGAIN : MARK;
  }

 private:
  static constexpr int HEADROOM = 2;

  Notes& notes;
  int team, other, exponents[OPERANDS], turn = 0;

  static DEVICE bool is_normal(int exponent) { return -126 <= exponent && exponent <= 126; }
};

// Each block has `marks_per_block` marks of its own, one for each job or tile.
DEVICE u8* marks_of_block(u8* marks, const Layout& layout) {
  return marks + blockIdx.x * layout.marks_per_block.wide;
}

// The whole block asks.
DEVICE bool has_marks(const u8* marks, int count) {
  bool marked = false;
  for (int i = threadIdx.x; i < count; i += ALL_THREADS) marked |= marks[i];
  return __syncthreads_or(marked);
}
