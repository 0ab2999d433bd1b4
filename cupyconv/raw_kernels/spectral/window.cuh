// What the first digit of a pass reads and writes. For an outer pass that is a tile of x, w or y.
// For an inner pass it is a strip of the chunks that the outer one leaves, which come as a Side
// too. Either way a butterfly's points are evenly spaced in memory, and some of them are absent.
#pragma once
#include "spectral/digits.cuh"
#include "spectral/tiles.cuh"

constexpr int LINE_AXIS = Own::axis(0);
constexpr int ELEMENTS = Own::radix(0) * (IS_OUTER && FOLDED ? 2 : 1);  // of a line
// Cells from one element to the next. The chunks have one cell for LANES on the last axis.
constexpr int LINE_STEP = Own::length(LINE_AXIS) / Own::radix(0) *
                          (IS_OUTER ? Inner::length(LINE_AXIS) : 1) /
                          (!IS_OUTER && LINE_AXIS == RANK - 1 ? LANES : 1);

// The cells of a tile that hold an element. One thread works it out for its block.
struct Window {
  Corner corner;
  int first[RANK], end[RANK];

  template <bool EXTENDS>
  DEVICE static Window of(const Side& side, const Corner& corner) {
    Window window = {corner};
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Track& t = side.track[a];
      auto cells_before = [&](Index element) {
        Index distance = larger<Index>(element - corner.start[a], 0);
        return smaller<Index>(PHASED ? (distance + t.step.value - 1) / t.step : distance, t.cells);
      };
      window.first[a] = EXTENDS ? 0 : cells_before(0);
      window.end[a] = EXTENDS ? Index(t.cells) : cells_before(t.size);
    }
    return window;
  }
};

// The elements of one butterfly.
template <class T, bool EXTENDS = false>
struct Line {
  using Mask = Either<(ELEMENTS > 32), u64, u32>;
  const Track& track;
  int boundary;
  T* origin;
  Index start;
  Mask present;

  // `part` has an outer pass's place among the cells that its digits step over.
  DEVICE Line(T* array, const Side& side, const Window& window, const int* part, u32 b,
              int boundary)
      : track(side.track[LINE_AXIS]), boundary(boundary) {
    constexpr int INSIDE[] = {Inner::length(0), Inner::length(1), Inner::length(2)};
    int cell[RANK];
    Own::cells(b, cell);
    i64 offset = window.corner.offset;
    if constexpr (IS_OUTER) {
#pragma unroll
      for (int a = 0; a < RANK; ++a) cell[a] = cell[a] * INSIDE[a] + (INSIDE[a] > 1 ? part[a] : 0);
      cell[RANK - 1] += b % LANES;
    } else {
      offset += b % STRIP * LANES + u32(cell[RANK - 1]) % LANES;
      cell[RANK - 1] = u32(cell[RANK - 1]) / LANES;
    }

    auto elements_before = [&](int end) {
      return (u64(1) << u32(end - cell[LINE_AXIS] + LINE_STEP - 1) / LINE_STEP) - 1;
    };
    present = elements_before(window.end[LINE_AXIS]) - elements_before(window.first[LINE_AXIS]);
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Track& t = side.track[a];
      Index at = window.corner.start[a] + (PHASED ? cell[a] * t.step.value : cell[a]);
      if (a == LINE_AXIS) start = at;
      else if (cell[a] < window.first[a] || cell[a] >= window.end[a]) present = 0;
      if (EXTENDS) at = a == LINE_AXIS ? 0 : source_of(boundary, t.size, at);
      offset += at * t.stride;
    }
    origin = (T*)opaque(i64(array + offset));
  }

  // Tested like this, a bit takes one instruction and not three.
  DEVICE bool has(int element) const {
    return opaque(int(u32(present >> element / 32 * 32) & 1u << element % 32));
  }

  DEVICE T* operator[](int element) const {
    Index step = PHASED ? LINE_STEP * track.step.value : LINE_STEP;
    if (EXTENDS)
      return origin + source_of(boundary, track.size, start + element * step) * track.stride;
    return plus_bytes(origin, i64(opaque(Index(step * track.stride * sizeof(T)))) * element);
  }
};
