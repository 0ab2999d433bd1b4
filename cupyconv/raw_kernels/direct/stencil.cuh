// The unrolled heart of both stencil kernels. A thread reads each row of its window once, as whole
// vectors, and uses it for every output of its tile and every tap of its box that it joins.
#pragma once
#include "../ordered.cuh"
#include "tiling.cuh"

constexpr int VECTOR = 16 / sizeof(Cell);
using Vector = Pack<Cell, VECTOR>;
using BoxTap = Point<Height::BOX, Width::BOX>;
using BoxNumber = Point<Height::BOXES, Width::BOXES>;
constexpr int BOX = Depth::BOX * Height::BOX * Width::BOX;
constexpr int BOXES = Depth::BOXES * Height::BOXES * Width::BOXES;

// A copy of some aligned cells of shared memory, in whole vectors.
template <class T, int LENGTH>
struct Run {
  static constexpr int N = 16 / sizeof(T), VECTORS = (LENGTH + N - 1) / N;
  T at[VECTORS * N];

  DEVICE void load(int address, int vector) {
    Pack<T, N> pack = load_shared<Pack<T, N>>(address + vector * 16);
#pragma unroll
    for (int i = 0; i < N; ++i) at[vector * N + i] = pack.at[i];
  }

  DEVICE void load(int address) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) load(address, vector);
  }
};

// The cells of one row of a window that the first WIDTHS taps meet.
template <int WIDTHS>
struct WindowRow : Run<Cell, Width::span(WIDTHS)> {
  DEVICE void load_needed(int address) {
#pragma unroll
    for (int vector = 0; vector < this->VECTORS; ++vector)
      if (Width::needs(vector * VECTOR, VECTOR, WIDTHS)) this->load(address, vector);
  }
};

template <class T, class Weight>
DEVICE void multiply_add(T& sum, T cell, Weight weight) {
  if constexpr (ORDER == NDIMAGE) {
    add_in_order(sum, cell, weight);
  } else if constexpr (is_complex<Weight>) {
    sum.re += cell.re * weight.re, sum.re -= cell.im * weight.im;
    sum.im += cell.re * weight.im, sum.im += cell.im * weight.re;
  } else {
    sum = sum + cell * weight;
  }
}

// Which tile of a block, and where its first cells are.
struct Tile {
  int sample, z, y, x;

  // Takes its digits from `index`. Neighbours in that order fall in different banks: along the
  // last axis only if they are an odd number of vectors apart, and otherwise by the patch's skews.
  DEVICE Tile(int& index, const SmallDivisor (&counts)[4]) {
    constexpr bool ROWS_FIRST = Width::STEP / VECTOR % 2 == 0;
    if (!ROWS_FIRST) x = take(index, counts[3]);
    y = OutputMover::uses(HEIGHT) ? take(index, counts[2]) : 0;
    z = OutputMover::uses(DEPTH) ? take(index, counts[1]) : 0;
    sample = OutputMover::uses(SAMPLE) ? take(index, counts[0]) : 0;
    if (ROWS_FIRST) x = take(index, counts[3]);
  }

  DEVICE int window(const Block& block, int group, int channel) const {
    return block.input.address(sample, group, channel, z * Depth::STEP, y * Height::STEP,
                               x * Width::STEP);
  }

  DEVICE int outputs(const Block& block, int group, int filter) const {
    return block.output.address(sample, group, filter, z * Depth::TILE, y * Height::TILE,
                                x * Width::TILE);
  }
};

// Calls `pair(cells.at, output, tap)` for each row of outputs and row of taps that meet, in the
// row-major order of the taps. The box has DEPTHS x HEIGHTS x WIDTHS taps.
template <int DEPTHS, int HEIGHTS, int WIDTHS, class Pair>
DEVICE void for_each_row(const InputMover& input, int window, BoxNumber box, Pair pair) {
  window += input.offset(WIDTH, box.x * Width::BOX_STEP);
#pragma unroll
  for (int z = 0; z < Depth::span(DEPTHS); z += Depth::GAP)
#pragma unroll
    for (int y = 0; y < Height::span(HEIGHTS); y += Height::GAP) {
      int row = window + input.offset(DEPTH, box.z * Depth::BOX_STEP + z) +
                input.offset(HEIGHT, box.y * Height::BOX_STEP + y);
      WindowRow<WIDTHS> cells;
      if (Depth::needs(z, 1, DEPTHS) && Height::needs(y, 1, HEIGHTS)) cells.load_needed(row);
#pragma unroll
      for (int i = 0; i < Depth::TILE * Height::TILE; ++i) {
        Output output(i * Width::TILE);
        BoxTap tap(Depth::tap(output.z, z, DEPTHS), Height::tap(output.y, y, HEIGHTS), 0);
        if (tap.z >= 0 && tap.y >= 0) pair(cells.at, output, tap);
      }
    }
}
