// The tiles of an FFT correlation, which every kernel in this folder shares. tiling.py has the
// geometry. A correlation becomes, for each group and frequency, one matrix product:
//   sums[row, column] = sum over terms of  data[row, term] * conj(filters[column, term])
//   a row is (sample, phase and tile on each axis);
//   a column is (tap phase on each axis if UPSAMPLED, filter);
//   a term is (box on each axis and, unless UPSAMPLED, its tap phase; channel).
// The tiles of one row or one column are a bundle. Data bundles come first, then filter bundles.
// Each tile is transformed in place, so its last axis has room for the extra frequency.
#pragma once
#include "geometry.cuh"
#include "output.cuh"

using Real = RealOf<Value>;

struct Lattice {
  Axis axis;
  Divisor outputs, phases, tap_phases, tiles, boxes;
  Divisor tile, pitch;  // outputs that a tile gives, and its cells in memory
  Count box, filled;    // taps in a box, and the inputs in a tile
  Divisor phase_step;
  Count x_start, x_phase, x_tap_phase, x_step, w_step;
};

struct Params {
  Scalars scalars;
  Count jobs;
  Divisor parts, spots, chunks;  // the radices in which a kernel numbers its blocks and jobs
  Divisor groups, rows, columns, filters, channels;
  Count terms, cells, transformed;  // `cells` is the distance from one tile to the next
  i64 boundary;
  View x, w, y, bias;
  Lattice lattice[RANK];
};

// Where the first cell of a tile lies in x and in w.
struct Corner {
  Index x[RANK] = {}, w[RANK] = {};

  // Returns the sample.
  DEVICE Index add_row(const Params& p, Index row) {
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Lattice& l = p.lattice[a];
      x[a] += l.x_start + take(row, l.tiles) * l.tile.value * l.x_step;
      if (PHASED) x[a] += take(row, l.phases) * l.x_phase;
    }
    return row;
  }

  // Returns the filter.
  DEVICE Index add_column(const Params& p, Index column) {
    if (!UPSAMPLED) return column;
    Index filter = take(column, p.filters);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) w[a] += take(column, p.lattice[a].tap_phases);
    return filter;
  }

  // A segment is a term less its channel.
  DEVICE void add_segment(const Params& p, Index segment) {
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Lattice& l = p.lattice[a];
      Index taps = take(segment, l.boxes) * l.box;
      Index phase = PHASED && !UPSAMPLED ? take(segment, l.tap_phases) : 0;
      x[a] += taps * l.x_step + phase * l.x_tap_phase;
      w[a] += taps * l.w_step + phase;
    }
  }

  // Whether a cell of the tile holds an element of w (FILTER) or of x, and that element's offset.
  template <bool FILTER>
  DEVICE bool find(const Params& p, const Index* cell, i64& offset) const {
    bool present = true;
    offset = 0;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Lattice& l = p.lattice[a];
      Index step = smaller<Index>(cell[a], (FILTER ? l.box : l.filled) - 1);
      Index at = FILTER ? w[a] + step * l.w_step : x[a] + step * l.x_step;
      if (EXTENDED && !FILTER) at = source_of(p.boundary, l.axis.inputs, at);
      present &= step == cell[a] && within(at, FILTER ? l.axis.taps : l.axis.inputs);
      offset += at * (FILTER ? l.axis.w_stride : l.axis.x_stride);
    }
    return present;
  }
};

DEVICE void split_cell(const Params& p, Index cell, Index* coordinates) {
#pragma unroll
  for (int a = RANK - 1; a > 0; --a) coordinates[a] = take(cell, p.lattice[a].pitch);
  coordinates[0] = cell;
}

DEVICE Index data_bundle(const Params& p, Index group, Index row) {
  return group * p.rows.value + row;
}
DEVICE Index filter_bundle(const Params& p, Index group, Index column) {
  return p.groups.value * p.rows.value + group * p.columns.value + column;
}

// A transform would spread NaN and infinity over a whole tile, and its sums may overflow or flush
// where the plain sum does not. So the kernels keep marks, which start as zeros. The first word
// says whether anything needs repair.cu; then each bundle has these.
struct Marks {
  u32 exponent;   // the highest among its finite values
  u32 nonfinite;  // whether any bit is set
  u32 bits[1];    // for each cell of a tile, whether any term had a non-finite value there
};

DEVICE Index mask_words(const Params& p) { return p.cells / 32 + 2; }
DEVICE Marks* marks_of(const Params& p, const u32* marks, Index bundle) {
  return (Marks*)(marks + 1 + i64(bundle) * (2 + mask_words(p)));
}

DEVICE u32 exponent_of(float value) { return __float_as_uint(value) >> 23 & 0xff; }
DEVICE u32 exponent_of(double value) { return __double2hiint(value) >> 20 & 0x7ff; }
template <class R>
DEVICE u32 exponent_of(Complex<R> value) {
  return larger(exponent_of(value.re), exponent_of(value.im));
}
constexpr u32 NONFINITE = sizeof(Real) == 4 ? 0xff : 0x7ff;

// The power of two to divide a bundle by. With both peaks within 2^+-BAND, the product of two
// spectra, summed over any number of terms that fits in memory, stays far inside the normal range.
DEVICE int excess_of(const Marks* marks) {
  constexpr int BAND = sizeof(Real) == 4 ? 28 : 400;
  int power = int(marks->exponent) - int(NONFINITE / 2);
  return marks->exponent ? power - smaller(larger(power, -BAND), BAND) : 0;
}

template <class T>
DEVICE T times_power_of_two(T value, int power) {
  if constexpr (is_complex<T>) return {ldexp(value.re, power), ldexp(value.im, power)};
  else return ldexp(value, power);
}
