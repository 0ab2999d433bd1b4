// A correlation as a product of matrices, for the tensor cores:
//   sums[row, tile] = sum over entries of  band[row, entry] * windows[entry, tile]
// A *row* is a filter and an output of the tile, and an *entry* a channel and a cell of the tile's
// window. With one output in a tile, the band is the filter and the taps are merely folded into the
// sum. With more, it holds the filter once for each output, shifted, and zeros elsewhere; that
// gives a single filter enough rows. `windows` is never built: lanes gather it from the patch.
//
// Tiles that are neighbours along SLIDE_AXIS have windows that overlap, so a warp gathers each
// *plane* of theirs once, and *slides* the band over it. Entries then leave that axis out.
#pragma once
#include "../formats.cuh"
#include "window.cuh"

// An mma takes 16 rows and 8 columns. A NARROW band is its right operand instead, with 8 rows and
// 16 columns: smaller tiles put fewer zeros in the band, but there is twice as much to gather.
constexpr int ROW_OCTETS = NARROW ? 1 : 2, COLUMN_OCTETS = NARROW ? 2 : 1;
using RowFragment = u32[Format::PLANES][2 * ROW_OCTETS];
using ColumnFragment = u32[Format::PLANES][2 * COLUMN_OCTETS];

using BandUnit = Pack<u32, 2 * ROW_OCTETS>;  // one plane of a lane's RowFragment

template <class Rows, class Columns>
DEVICE void multiply(Sum* sums, const Rows& rows, const Columns& columns) {
  if constexpr (NARROW) Format::multiply(sums, columns, rows);
  else Format::multiply(sums, rows, columns);
}

// Which of a lane's four sums is that of its first or second row, and its first or second column.
DEVICE constexpr int sum_index(int row, int column) {
  return NARROW ? 2 * column + row : 2 * row + column;
}

// Lanes gather words, so 16-bit cells come in pairs. In a correlation those are neighbours in the
// patch: channels if CHANNELS_INNER, and otherwise along the last axis.
constexpr int PAIR = sizeof(Cell) == 2 ? 2 : 1, ENTRY_CELLS = WEIGHT_GRADIENT ? 1 : PAIR;
using Word = Pack<Cell, PAIR>;

// The entries of a window along one axis, each of which stands for SPREAD cells that are met.
template <class Line, int SPREAD, int ALIGNMENT = 1>
struct Entries {
  static constexpr int FIRST = Line::FIRST / ALIGNMENT * ALIGNMENT;
  static constexpr int GAP = SPREAD > 1 ? SPREAD : Line::GAP;
  static constexpr int COUNT = (Line::span(Line::TAPS) - 1 - FIRST) / GAP + 1;

  DEVICE static constexpr int cell(int entry) { return FIRST + entry * GAP; }
  DEVICE static constexpr int entry(int cell) { return (cell - FIRST) / GAP; }
};
constexpr int WIDTH_CELLS = CHANNELS_INNER ? 1 : ENTRY_CELLS;
using Depths = Entries<Depth, SLIDE_AXIS == 0 ? SLIDES : 1>;
using Heights = Entries<Height, SLIDE_AXIS == 1 ? SLIDES : 1>;
using Widths = Entries<Width, WIDTH_CELLS, WIDTH_CELLS>;
using WindowPoint = Point<Heights::COUNT, Widths::COUNT>;
constexpr int WINDOW = Depths::COUNT * Heights::COUNT * Widths::COUNT;

// Slide s of tile j meets plane j * SLIDE_STEP + s.
constexpr int SLIDE_STEP = SLIDES == 1 ? 1 : SLIDE_AXIS == 0 ? Depth::STEP : Height::STEP;

// The first cell of an entry, in a patch of `chunk` channels. Entries follow the patch's order.
struct Entry {
  int channel, z, y, x;
  bool exists;

  DEVICE Entry(u32 index, u32 chunk) {
    u32 words = CHANNELS_INNER ? chunk / ENTRY_CELLS : chunk;
    exists = index < words * WINDOW;
    if (!exists) index = 0;
    WindowPoint point(CHANNELS_INNER ? index / words : index % WINDOW);
    channel = CHANNELS_INNER ? index % words * ENTRY_CELLS : index / WINDOW;
    z = Depths::cell(point.z), y = Heights::cell(point.y), x = Widths::cell(point.x);
  }

  template <class Mover>
  DEVICE int address(const Mover& input, int group) const {
    return input.address(0, group, channel, z, y, x);
  }
};

// Rows follow the order of the patch of y. One past the FILTERS of a block borrows the first.
struct BandRow {
  bool exists;
  int filter;
  Output output;

  DEVICE explicit BandRow(u32 row)
      : exists(row < FILTERS * TILE),
        filter(!exists         ? 0
               : FILTERS_INNER ? row % FILTERS
                               : row / TILE),
        output(!exists         ? 0
               : FILTERS_INNER ? row / FILTERS
                               : row % TILE) {}

  template <class Mover>
  DEVICE int address(const Mover& mover, int group) const {
    return mover.address(0, group, filter, output.z, output.y, output.x);
  }
};

// Where a tile's cells lie in the two patches, relative to those of the first tile.
struct Offsets {
  int input, output;
};

// A tile's offsets are the sum of those of its lane, its warp and its column tile. In x the last
// is a plane.
struct Tiles {
  Offsets lane[16], warp[16], column[MOST_PLANES];
};

// Turns N gathered words into a fragment. Unless EXTREME, the largest floats come out non-finite.
template <bool LEFT, bool EXTREME, int N>
DEVICE void encode(const Word (&gathered)[N], u32 (&fragment)[Format::PLANES][N]) {
  Operand values[Format::CHANNELS] = {};
  u32 words[Format::PLANES][8];
  memcpy(values, gathered, sizeof gathered);
  if constexpr (PAIR == 2) memcpy(words, gathered, sizeof gathered);
  else Format::template encode<LEFT, false, EXTREME>(values, words);
#pragma unroll
  for (int i = 0; i < N * Format::PLANES; ++i) fragment[i / N][i % N] = words[i / N][i % N];
}
