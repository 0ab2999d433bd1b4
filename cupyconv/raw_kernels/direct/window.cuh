// The filter's geometry, which is compiled in; tiling.py is the planner's side.
// A *tile* is the few outputs that are computed together: by one thread in a stencil, and as one
// column of a banded product. Its *window* is the cells of x that they meet.
#pragma once
#include "../geometry.cuh"

// One axis. Output o of a tile and tap t meet cell (o * STRIDE + t * DILATION + PHASE) / UP of the
// tile's window, if that is whole. A stencil unrolls a *box* of taps at a time.
template <int ALL_TAPS, int STRIDE, int DILATION, int UP, int PHASE, int OUTPUTS, int BOX_TAPS>
struct Line {
  static constexpr int TAPS = ALL_TAPS, TILE = OUTPUTS, PHASES = UP, BOX = BOX_TAPS;
  static constexpr int BOXES = (TAPS + BOX - 1) / BOX;
  static constexpr int STEP = TILE * STRIDE / UP, BOX_STEP = BOX * DILATION / UP;  // in cells
  static constexpr int FIRST = (PHASE + UP - 1) / UP;  // the cells before it only align vectors
  static constexpr int GAP = TILE == 1 && UP == 1 ? DILATION : 1;  // between cells that are met

  DEVICE static constexpr int span(int taps) {
    return ((TILE - 1) * STRIDE + (taps - 1) * DILATION + PHASE) / UP + 1;
  }

  // The cell that an output and a tap meet, or -1.
  DEVICE static constexpr int cell(int output, int tap) {
    int reach = output * STRIDE + tap * DILATION + PHASE;
    return reach % UP ? -1 : reach / UP;
  }

  // False if the first `taps` taps surely meet none of `count` cells from `first` on.
  DEVICE static constexpr bool needs(int first, int count, int taps) {
    int reach = (first + count - 1) * UP - PHASE, nearest = smaller(reach / DILATION, taps - 1);
    return reach >= 0 && (TILE - 1) * STRIDE + nearest * DILATION + PHASE >= first * UP;
  }

  // The tap that joins an output and a cell, if it is among the first `taps`, or -1.
  DEVICE static constexpr int tap(int output, int cell, int taps = TAPS) {
    int reach = cell * UP - output * STRIDE - PHASE;
    return reach < 0 || reach % DILATION || reach / DILATION >= taps ? -1 : reach / DILATION;
  }
};

using Depth = Line<DEPTH_LINE>;
using Height = Line<HEIGHT_LINE>;
using Width = Line<WIDTH_LINE>;
constexpr int TAPS = Depth::TAPS * Height::TAPS * Width::TAPS;
constexpr int TILE = Depth::TILE * Height::TILE * Width::TILE;

// A place in a box whose two inner sizes are HEIGHTS and WIDTHS.
template <int HEIGHTS, int WIDTHS>
struct Point {
  int z, y, x;

  DEVICE constexpr Point(int z, int y, int x) : z(z), y(y), x(x) {}
  DEVICE constexpr Point(u32 i) : z(i / WIDTHS / HEIGHTS), y(i / WIDTHS % HEIGHTS), x(i % WIDTHS) {}
  DEVICE constexpr int index() const { return (z * HEIGHTS + y) * WIDTHS + x; }
};
using Tap = Point<Height::TAPS, Width::TAPS>;
using Output = Point<Height::TILE, Width::TILE>;

using Cell = CELL_TYPE;

template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
  T at[N];
};

struct Filters {
  View view;
  i64 stride[3];

  DEVICE i64 at(Index filter, Index group, Index channel, Tap tap) const {
    return view.at(filter, group, channel) + tap.z * stride[0] + tap.y * stride[1] +
           tap.x * stride[2];
  }
};
