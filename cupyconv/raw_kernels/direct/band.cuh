// A correlation as a product of matrices, for the tensor cores:
//   sums[row, tile] = sum over entries of  band[row, entry] * windows[entry, tile]
// A *row* is a filter and an output of the tile, and an *entry* a channel and a cell of the tile's
// window. With one output in a tile, the band is the filter and the taps are merely folded into the
// sum. With more, it holds the filter once for each output, shifted, and zeros elsewhere; that
// gives a single filter enough rows. `windows` is never built: lanes gather it from the patch.
#pragma once
#include "../formats.cuh"
#include "window.cuh"

// Lanes gather words, so an entry of 16-bit cells is two neighbours.
constexpr int PAIR = sizeof(Cell) == 2 ? 2 : 1;
using Word = Pack<Cell, PAIR>;

// The entries of a window along one axis.
template <class Line, int CELLS = 1>
struct Entries {
  static constexpr int FIRST = Line::FIRST / CELLS * CELLS, GAP = CELLS > 1 ? CELLS : Line::GAP;
  static constexpr int COUNT = (Line::span(Line::TAPS) - 1 - FIRST) / GAP + 1;

  DEVICE static constexpr int cell(int entry) { return FIRST + entry * GAP; }
  DEVICE static constexpr int entry(int output, int tap) {
    return (Line::cell(output, tap) - FIRST) / GAP;
  }
};
using Depths = Entries<Depth>;
using Heights = Entries<Height>;
using Widths = Entries<Width, PAIR>;
using Entry = Point<Heights::COUNT, Widths::COUNT>;
constexpr int WINDOW = Depths::COUNT * Heights::COUNT * Widths::COUNT;

// Where in a patch the first tile has an entry. One past the chunk borrows the first.
template <class Mover>
DEVICE int address_of_entry(const Mover& input, int group, u32 index, int chunk) {
  if (index >= chunk * WINDOW) index = 0;
  Entry e(index % WINDOW);
  return input.address(0, group, index / WINDOW, Depths::cell(e.z), Heights::cell(e.y),
                       Widths::cell(e.x));
}

template <class Mover>
DEVICE int address_of_row(const Mover& output, int group, u32 row) {
  Output o(row % TILE);
  return output.address(0, group, row / TILE, o.z, o.y, o.x);
}

// Where a tile's cells lie in the two patches, relative to those of the first tile.
struct Offsets {
  Count input, output;
};

// A tile's offsets are the sum of those of its lane, its octet of lanes, and its warp.
struct Tiles {
  Offsets lane[8], warp[8], octet[MOST_OCTETS];
};

// Turns N gathered words into a fragment. Unless EXTREME, the largest floats come out non-finite.
template <bool LEFT, bool EXTREME, int N>
DEVICE void encode(const Word (&gathered)[N], u32 (&fragment)[Format::PLANES][N]) {
  if constexpr (PAIR == 2 || same<Format, WidenedFloat>) {
    memcpy(fragment, gathered, sizeof gathered);
  } else {
    Operand values[Format::CHANNELS] = {};
    u32 words[Format::PLANES][8];
    memcpy(values, gathered, sizeof gathered);
    Format::template encode<LEFT, false, EXTREME>(values, words);
#pragma unroll
    for (int i = 0; i < N * Format::PLANES; ++i) fragment[i / N][i % N] = words[i / N][i % N];
  }
}

// Whether any thread of the block holds a sum that is not finite. It is also a barrier.
template <int N, class Sums>
DEVICE bool any_not_finite(const Sums& sums) {
  Sum all[4] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) all[i % 4] += sums[i];
  return __syncthreads_or(!isfinite(all[0] + all[1] + all[2] + all[3]));
}
