// The unrolled heart of both stencil kernels. A thread reads each row of its window once, and uses
// it for every output of its tile and every tap of its box that it joins.
#pragma once
#include "../ordered.cuh"
#include "sums.cuh"
#include "tiling.cuh"

// Rows are read as whole vectors. But channels-last depthwise data stays as it is: neighbouring
// threads then take neighbouring groups, and read single cells.
constexpr bool ACROSS_GROUPS = InputMover::CONTIGUOUS == GROUP;
constexpr int VECTOR = ACROSS_GROUPS ? 1 : 16 / sizeof(Value);
using BoxTap = Point<Height::BOX, Width::BOX>;
using BoxNumber = Point<Height::BOXES, Width::BOXES>;
constexpr int BOX = Depth::BOX * Height::BOX * Width::BOX;
constexpr int BOXES = Depth::BOXES * Height::BOXES * Width::BOXES;

// The first LENGTH cells of a row of a patch, in registers.
template <int LENGTH>
struct Row {
  static constexpr int VECTORS = (LENGTH + VECTOR - 1) / VECTOR;
  Value at[VECTORS * VECTOR];

  // Takes the vectors for which `needed(first cell)` holds.
  template <class Mover, class Needed>
  DEVICE void load(const Mover& mover, int address, Needed needed) {
#pragma unroll
    for (int x = 0; x < VECTORS * VECTOR; x += VECTOR)
      if (needed(x)) {
        auto cells =
            load_shared<Pack<typename Mover::Cell, VECTOR>>(address + mover.offset(WIDTH, x));
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) at[x + i] = convert<Value>(cells.at[i]);
      }
  }
};

// The cells of one row of a window that the first WIDTHS taps meet.
template <int WIDTHS>
struct WindowRow : Row<Width::span(WIDTHS)> {
  DEVICE void load_needed(const InputMover& input, int address) {
    this->load(input, address, [](int x) { return Width::needs(x, VECTOR, WIDTHS); });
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
    constexpr bool ROWS_FIRST = ACROSS_GROUPS || Width::STEP / VECTOR % 2 == 0;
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

  DEVICE int outputs(const OutputMover& output, int group, int filter) const {
    return output.address(sample, group, filter, z * Depth::TILE, y * Height::TILE,
                          x * Width::TILE);
  }
};

// Calls `pair(cells, output, tap)` for each row of outputs and row of taps that meet, in the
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
      if (Depth::needs(z, 1, DEPTHS) && Height::needs(y, 1, HEIGHTS)) cells.load_needed(input, row);
#pragma unroll
      for (int i = 0; i < Depth::TILE * Height::TILE; ++i) {
        Output output(i * Width::TILE);
        BoxTap tap(Depth::tap(output.z, z, DEPTHS), Height::tap(output.y, y, HEIGHTS), 0);
        if (tap.z >= 0 && tap.y >= 0) pair(cells.at, output, tap);
      }
    }
}
