// What the two products share: the spectra of the data (x), the filters (w) and the sums (y),
// numbered as tiles.cuh says.
#pragma once
#include "geometry.cuh"
#include "output.cuh"

using Spectrum = Complex<RealOf<Value>>;

struct Params {
  Scalars scalars;
  Count groups, rows, columns, terms, pitch;  // `pitch` is the distance between spectra
  Divisor column_parts, row_parts, spots;     // the radices of a job

  // Rows and columns past the end repeat the last one, and are not written.
  DEVICE Index data_at(Index group, Index row) const {
    return (smaller<Index>(row, rows - 1) * groups + group) * terms * pitch;
  }
  DEVICE Index filter_at(Index group, Index column) const {
    return (group * columns + smaller<Index>(column, columns - 1)) * terms * pitch;
  }
  DEVICE Index sum_at(Index group, Index row, Index column) const {
    return ((row * groups + group) * columns + column) * pitch;
  }
};
