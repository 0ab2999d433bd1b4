// Where the tiles of an FFT correlation lie in x, w and y. tiling.py has the geometry.
// A correlation becomes, for each group and frequency, one matrix product:
//   sums[row, column] = sum over terms of  data[row, term] * conj(filters[column, term])
//   a row is (sample, phase and tile on each axis);
//   a column is (tap phase on each axis if UPSAMPLED, filter);
//   a term is (box on each axis and, unless UPSAMPLED, its tap phase; channel).
// The tiles of one row or one column of a group are a bundle. Tiles are numbered by
// (row, group, column, term), less the digit that they lack: data a column, filters a row, and sums
// a term.
#pragma once
#include "spectral/notes.cuh"

struct Geometry {
  Divisor groups, filters, channels;
  i64 boundary;
  struct {
    Divisor tiles, phases, boxes, tap_phases;
  } axis[RANK];
};

// Which tile.
struct Place {
  Index sample = 0, group = 0, filter = 0, channel = 0;
  Index tile[RANK] = {}, phase[RANK] = {}, box[RANK] = {}, tap_phase[RANK] = {};

  Place() = default;
  DEVICE Place(const Geometry& g, Index row, Index group, Index column, Index term) : group(group) {
    channel = take(term, g.channels);
    filter = UPSAMPLED ? take(column, g.filters) : column;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      tile[a] = take(row, g.axis[a].tiles);
      box[a] = take(term, g.axis[a].boxes);
      if (PHASED) {
        phase[a] = take(row, g.axis[a].phases);
        tap_phase[a] = take(UPSAMPLED ? column : term, g.axis[a].tap_phases);
      }
    }
    sample = row;
  }
};

// One axis of an array. The first `cells` cells of a tile stand for every `step`-th of its `size`
// elements, from a start that is linear in the place.
struct Track {
  Count start, per_tile, per_phase, per_box, per_tap_phase;
  Divisor step;
  Count size, cells;
  i64 stride;
};

// An array, with its offset and strides in elements.
struct Side {
  i64 offset, sample, group, filter, channel;
  Track track[RANK];
};

// Where the first cell of a tile lies in an array.
struct Corner {
  i64 offset;
  Index start[RANK];

  DEVICE static Corner of(const Side& side, const Place& place) {
    Corner corner = {side.offset + place.sample * side.sample + place.group * side.group +
                     place.filter * side.filter + place.channel * side.channel};
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Track& t = side.track[a];
      corner.start[a] = t.start + place.tile[a] * t.per_tile + place.phase[a] * t.per_phase +
                        place.box[a] * t.per_box + place.tap_phase[a] * t.per_tap_phase;
    }
    return corner;
  }

  // Whether a cell holds an element, and that element's offset. EXTENDS is for x with a boundary.
  template <bool EXTENDS = false>
  DEVICE bool find(const Side& side, const Index* cell, i64& element, int boundary = 0) const {
    bool present = true;
    element = offset;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Track& t = side.track[a];
      Index step = smaller<Index>(cell[a], t.cells - 1);
      Index at = start[a] + (PHASED ? step * t.step.value : step);
      if (EXTENDS) at = source_of(boundary, t.size, at);
      present &= step == cell[a] && within(at, t.size);
      element += at * t.stride;
    }
    return present;
  }
};

// Splits a number into a digit for each axis. The first axis takes whatever is left.
DEVICE void split(Index number, const Divisor* radices, Index* digits) {
#pragma unroll
  for (int a = RANK - 1; a > 0; --a) digits[a] = take(number, radices[a]);
  digits[0] = number;
}
