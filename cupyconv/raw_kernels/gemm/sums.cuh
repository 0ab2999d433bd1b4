// A thread's running sums.
//
// Tensor cores truncate as they add, so float32 is summed on three levels: CHAIN steps on the
// tensor cores, those sums in registers, and with LONG_SUM, every RETIRE_STEPS steps, in float64.
#pragma once
#include "block.cuh"

constexpr int SUMS = ROW_TILES * COLUMN_TILES * 4;

// In local memory: it is touched too seldom to deserve registers.
using Retired = volatile double[LONG_SUM ? SUMS : 1];

struct Sums {
  Sum recent[SUMS];
  Retired& retired;
  int unretired_steps;

  DEVICE explicit Sums(Retired& retired) : retired(retired) {}

  DEVICE void clear() {
    unretired_steps = 0;
#pragma unroll
    for (int i = 0; i < SUMS; ++i) recent[i] = 0;
#pragma unroll 4
    for (int i = 0; i < LONG_SUM * SUMS; ++i) retired[i] = 0;
  }

  // A short chain rounds the sums as often as a whole one.
  DEVICE void count_chain() { unretired_steps += CHAIN; }

  DEVICE void retire_if_due() {
    if (!LONG_SUM || unretired_steps < RETIRE_STEPS) return;
    unretired_steps = 0;
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      double old[4] = {retired[i], retired[i + 1], retired[i + 2], retired[i + 3]};  // together
#pragma unroll
      for (int j = 0; j < 4; ++j) retired[i + j] = old[j] + recent[i + j], recent[i + j] = 0;
    }
  }

  // Leaves the totals in `recent`. Adding them up where they are written is slow to compile.
  DEVICE void close() {
#pragma unroll
    for (int i = 0; i < LONG_SUM * SUMS; ++i) recent[i] += retired[i];
  }
};
