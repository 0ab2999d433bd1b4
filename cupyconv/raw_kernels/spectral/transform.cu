// One pass of our own transforms: FORWARD, BACKWARD, or both with the product between them.
// A block holds POINTS points in shared memory, and takes one digit at a time through registers.
// Spectra stay in the order in which they fall, which is the same for data and filters.
//
//   pass    reads (x)                    writes (y)
//   outer   FORWARD: x or w              a chunk for each part of the tile
//           BACKWARD: those chunks       the result, with its bias
//   inner   FORWARD: a strip of chunks   a block of the spectrum
//           BACKWARD: such a block       a strip of chunks
// Both ways at once, it reads as FORWARD, takes the filter's spectrum (w), and writes as BACKWARD.
//
// Real data is FOLDED: the second half of one axis becomes the imaginary part of the first half.
// With that axis's frequencies shifted by a quarter of a step, the complex transform evaluates the
// real polynomial at half the roots of z^n = -1, and the other half are their conjugates. So there
// is no untangling step. A product then wraps round with a minus sign, in cells that are not used.
#include "spectral/window.cuh"

struct Params {
  Scalars scalars;
  Divisor tiles, columns, terms;  // of this launch; 1 for the digit that its tiles lack
  Divisor parts, live[RANK];      // blocks of a tile; and of an outer pass, those on each axis
  Count first_live[RANK], first_row, first_note;
  i64 bias_offset, bias_group, bias_filter, source_pitch, sink_pitch;
  Real share;          // one over a tile's points
  Divisor neighbours;  // blocks of an inner pass that share cache lines
  Chunk chunk;
  Geometry geometry;
  Side source, sink;
};

constexpr bool READS_ARRAY = IS_OUTER && FORWARD, WRITES_ARRAY = IS_OUTER && BACKWARD;
constexpr bool BOTH_WAYS = FORWARD && BACKWARD;

// What a block has to do.
struct Task {
  Window source, sink;
  int part[RANK];
  u32 first_stored;
  i64 spectrum;  // the offset of the block's share: the filter's, if it goes both ways
  Index note;    // where its note goes, or -1
  Index data_bundle, filter_bundle;
  i64 bias;

  DEVICE void plan(const Params& p) {
    // Blocks that share cache lines come first, then those that share a halo or a filter.
    Index number = blockIdx.x, tile;
    if (IS_OUTER && LANES > 1) {
      tile = number, number = take(tile, p.parts);
    } else {
      Index neighbour = IS_OUTER ? 0 : take(number, p.neighbours);
      tile = take(number, p.tiles);
      if (!IS_OUTER) number = number * p.neighbours.value + neighbour;
    }
    Index row = tile, term = take(row, p.terms), column = take(row, p.columns);
    Index source_tile = BOTH_WAYS ? row : tile, group = take(row, p.geometry.groups);
    row += p.first_row;
    data_bundle = row * p.geometry.groups.value + group;
    filter_bundle = group * p.columns.value + column;
    spectrum = (i64(BOTH_WAYS ? filter_bundle : tile) * p.parts.value + number) * POINTS;
    first_stored = number * STRIP;

    Place place(p.geometry, row, group, column, term);
    auto corner = [&](const Side& side, i64 tile_offset) {
      Corner corner = Corner::of(side, IS_OUTER ? place : Place());
      if (!IS_OUTER) corner.offset += tile_offset + number * (STRIP * LANES);
      return corner;
    };
    if (FORWARD)
      source = Window::of<EXTENDED>(p.source, corner(p.source, source_tile * p.source_pitch));
    if (BACKWARD) sink = Window::of<false>(p.sink, corner(p.sink, tile * p.sink_pitch));
    if (READS_ARRAY)
      note = BOTH_WAYS && column ? -1 : p.first_note + source_tile * p.parts.value + number;
    if (WRITES_ARRAY) bias = p.bias_offset + group * p.bias_group + place.filter * p.bias_filter;
#pragma unroll
    for (int a = RANK - 1; a >= 0 && IS_OUTER && INNER_DIGITS; --a)
      part[a] = (take(number, p.live[a]) + p.first_live[a]) * (a == RANK - 1 ? LANES : 1);
  }
};

// Element e of a line is a point, or if it is folded, a part of one.
template <class T, int RADIX>
DEVICE T& element_of(Point (&points)[RADIX], int e) {
  if constexpr (is_complex<T>) return points[e];
  else return e < RADIX ? points[e].re : points[e - RADIX].im;
}

template <class X, class Y>  // so that only what this pass does is compiled
struct Pass {
  using Element = Either<IS_OUTER, Value, Point>;
  const Params& p;
  const Task& task;
  const X* x;
  const W* w;
  const Bias* biases;
  u32 *x_notes, *w_notes;
  Y* y;
  Real magnitude = 0;  // the sum over what this thread has read
  int excess = 0;      // what the block has divided that by

  DEVICE Line<const X, EXTENDED> source_line(u32 b) const {
    return {x, p.source, task.source, task.part, b, int(p.geometry.boundary)};
  }
  DEVICE static Element element(const Line<const X, EXTENDED>& line, int e) {
    return conjugate_if<CONJUGATES>(convert<Element>(load(line[e], line.has(e))));
  }

  template <int RADIX>
  DEVICE void read_source(u32 b, Point (&points)[RADIX]) {
    auto line = source_line(b);
#pragma unroll
    for (int e = 0; e < ELEMENTS; ++e) element_of<Element>(points, e) = element(line, e);
#pragma unroll
    for (int r = 0; r < RADIX && IS_OUTER; ++r)
      magnitude += fabs(points[r].re) + fabs(points[r].im);
  }

  template <int RADIX>
  DEVICE void write_sink(u32 b, Point (&points)[RADIX], int power, Value bias) const {
    Line<Y> line(y, p.sink, task.sink, task.part, b, 0);
    if constexpr (IS_OUTER) {
      Real share = p.share;
      if (power) {
#pragma unroll
        for (int r = 0; r < RADIX; ++r) points[r] = times_power_of_two(points[r] * share, power);
        share = 1;
      }
      auto sum = [&](int e) { return element_of<Value>(points, e) * share + bias; };
      if (keeps_old(p.scalars)) {
#pragma unroll
        for (int e = 0; e < ELEMENTS; ++e)
          if (line.has(e)) *line[e] = blend<true>(sum(e), *line[e], p.scalars);
      } else {
#pragma unroll
        for (int e = 0; e < ELEMENTS; ++e)
          store(line[e], blend<false>(sum(e), {}, p.scalars), line.has(e));
      }
    } else {
#pragma unroll
      for (int e = 0; e < ELEMENTS; ++e) store(line[e], points[e], line.has(e));
    }
  }

  // Transforms digit D. AGAIN starts from what read_carefully() has left in shared memory.
  template <int D, bool FORWARDS, bool BACKWARDS, bool AGAIN = false>
  DEVICE void run() {
    using S = Stage<D>;
    constexpr bool FROM_SOURCE = FORWARDS && D == 0 && !AGAIN, TO_SINK = BACKWARDS && D == 0;
    constexpr bool FROM_SPECTRUM = !FORWARDS && D == LAST, TO_SPECTRUM = !BACKWARDS && D == LAST;
    constexpr int ROUNDS = (S::BUTTERFLIES + THREADS - 1) / THREADS;
    u32 data_note = 0, filter_note = 0;
    Value bias = {};
    if constexpr (TO_SINK && IS_OUTER) {
      if (!FORWARD) data_note = load(x_notes + task.data_bundle);
      filter_note = load(w_notes + task.filter_bundle);
      bias = convert<Value>(load(biases + task.bias, biases));
    }
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      u32 b = round * THREADS + threadIdx.x;
      if (S::BUTTERFLIES % THREADS && b >= S::BUTTERFLIES) break;
      S s(b);
      auto spectrum = [&](auto* array, int r) {
        return array + task.spectrum + b + r * S::BUTTERFLIES;
      };
      if constexpr (FROM_SOURCE) read_source(b, s.points);
#pragma unroll
      for (int r = 0; r < S::RADIX && !FROM_SOURCE; ++r) {
        if constexpr (FROM_SPECTRUM) s.points[r] = load(spectrum(x, r));
        else s.points[r] = AGAIN ? s.in_shared(r) * two_to(-excess) : s.in_shared(r);
      }

      auto butterfly = s.butterfly(p.chunk, task.first_stored);
      if constexpr (FORWARDS) butterfly.forward(s.points);
      if constexpr (FORWARDS && BACKWARDS) {
#pragma unroll
        for (int r = 0; r < S::RADIX; ++r)
          s.points[r] = s.points[r] * conjugate_if<true>(load(spectrum(w, r)));
      }
      if constexpr (BACKWARDS) butterfly.backward(s.points);

      if constexpr (TO_SINK)
        write_sink(b, s.points, excess + excess_of(data_note) + excess_of(filter_note), bias);
#pragma unroll
      for (int r = 0; r < S::RADIX && !TO_SINK; ++r) {
        if constexpr (TO_SPECTRUM) store(spectrum(y, r), s.points[r]);
        else s.in_shared(r) = s.points[r];
      }
    }
  }

  // Reads the tile again without its non-finite values, and returns the block's note.
  DEVICE u32 read_carefully() {
    u32 note = 0;
#pragma unroll 1
    for (u32 b = threadIdx.x; b < Stage<0>::BUTTERFLIES; b += THREADS) {
      auto line = source_line(b);
#pragma unroll 2
      for (int r = 0; r < Stage<0>::RADIX; ++r) {
        Point point[1];
#pragma unroll
        for (int half = 0; half <= FOLDED; ++half)
          element_of<Value>(point, half) =
              noted(convert<Value>(element(line, r + half * Stage<0>::RADIX)), note);
        Stage<0>(b).in_shared(r) = point[0];
      }
    }
    return merged_in_block(note);
  }

  // The first digit is transformed in the hope that the values are ordinary. Ends in a barrier.
  template <bool ARRAY>
  DEVICE void start() {
    run<0, true, false>();
    if constexpr (ARRAY) {
      u32 note = EXPONENT_OF_ONE;
      bool unusual = __syncthreads_or(!(magnitude < two_to(BAND)));
      if (!unusual && !__syncthreads_or(magnitude > two_to(-BAND)))
        note = 0, unusual = __syncthreads_or(magnitude > 0);
      if (unusual) {
        note = read_carefully(), excess = excess_of(note);
        run<0, true, false, true>();
        __syncthreads();
      }
      if (threadIdx.x == 0 && task.note >= 0) x_notes[task.note] = note;
    } else {
      __syncthreads();
    }
  }

  // Digit D and those after it: forward on the way down, and backward on the way up.
  template <int D>
  DEVICE void descend() {
    if constexpr (D == LAST) {
      run<D, FORWARD, BACKWARD>();
    } else {
      if constexpr (FORWARD && D == 0) start<READS_ARRAY>();
      else if constexpr (FORWARD) run<D, true, false>(), __syncthreads();
      descend<D + 1>();
      if constexpr (BACKWARD) __syncthreads(), run<D, false, true>();
    }
  }
};

NOTED_KERNEL(fft_transform, THREADS, BLOCKS_PER_SM) {
  __shared__ Task task;
  if (threadIdx.x == 0) task.plan(p);
  __syncthreads();
  Pass<X, Y>{p, task, x, w, bias, x_notes, w_notes, y}.descend<0>();
}
