// Adds the terms that the transforms left out, those with a non-finite factor, to exactly the
// outputs (y) that they belong to. Any such term decides its sum, so it can come last.
// A job is a patch of outputs in one tile. The block looks through the cells of x and w that reach
// the patch, and marks the non-finite ones in words of 32; each output then visits only those.
// On ordinary data it reads the notes and leaves.
#include "spectral/tiles.cuh"

struct Params {
  Scalars scalars;
  Count jobs, blocks, terms;
  Divisor columns, patches[RANK], patch[RANK];
  Divisor data_words[RANK], filter_words[RANK];  // to look through, on each axis
  Geometry geometry;
  Side data, filter, result;
};

constexpr int LAST = RANK - 1, WARPS = THREADS / 32;

template <class T>
DEVICE bool is_settled(T sum) {
  if constexpr (is_complex<T>) return sum.re != sum.re && sum.im != sum.im;
  else return sum != sum;
}

DEVICE Index product_of(const Divisor* sizes) {
  Index product = 1;
#pragma unroll
  for (int a = 0; a < RANK; ++a) product *= sizes[a].value;
  return product;
}

// The non-finite cells among THREADS words, each of 32 cells along the last axis.
struct Marks {
  u32 words[THREADS], summary[WARPS];  // a bit for each cell, and for each word that has any
  Index firsts[THREADS][RANK];
  u32 highest[RANK], not_lowest[RANK];  // the box around them; a complement turns min into max

  DEVICE void clear() {
    words[threadIdx.x] = 0;
    if (threadIdx.x < WARPS) summary[threadIdx.x] = 0;
    if (threadIdx.x < RANK) highest[threadIdx.x] = not_lowest[threadIdx.x] = 0;
  }

  DEVICE void sum_up() {
    u32 word = words[threadIdx.x];
    if (!word) return;
    atomicOr(summary + threadIdx.x / 32, 1u << threadIdx.x % 32);
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      u32 first = firsts[threadIdx.x][a];
      atomicMax(highest + a, first + (a == LAST ? 31 - __clz(word) : 0));
      atomicMax(not_lowest + a, ~(first + (a == LAST ? __ffs(word) - 1 : 0)));
    }
  }
};

struct Job {
  const Params& p;
  const X* x;
  const W* w;
  Index row, group, column, origin[RANK];
  u32 data_note, filter_note;
  Corner data, filter;  // of the term in hand

  DEVICE Job(const Params& p, const X* x, const W* w, const u32* x_notes, const u32* w_notes,
             Index job)
      : p(p), x(x), w(w) {
#pragma unroll
    for (int a = LAST; a >= 0; --a) origin[a] = take(job, p.patches[a]) * p.patch[a].value;
    column = take(job, p.columns), data_note = x_notes[job];
    group = take(job, p.geometry.groups), row = job;
    filter_note = w_notes[group * p.columns.value + column];
  }

  DEVICE void output_cell(int output, Index* cell) const {
    split(output, p.patch, cell);
#pragma unroll
    for (int a = 0; a < RANK; ++a) cell[a] += origin[a];
  }

  // Whether the tile of w (FILTER) or of x has an element in this cell, and its value.
  template <bool FILTER>
  DEVICE bool read(const Index* cell, Value& value) const {
    i64 at;
    bool present = FILTER ? filter.find(p.filter, cell, at)
                          : data.find<EXTENDED>(p.data, cell, at, p.geometry.boundary);
    value = FILTER ? conjugate_if<CONJUGATE_W>(convert<Value>(load(w + at, present)))
                   : conjugate_if<CONJUGATE_X>(convert<Value>(load(x + at, present)));
    return present;
  }

  // The first cell of a word. The search starts in the middle, which reaches the most outputs.
  template <bool FILTER>
  DEVICE void word_cell(Index word, Index* cell) const {
    const Divisor* words = FILTER ? p.filter_words : p.data_words;
    split(word, words, cell);
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      cell[a] += words[a].value / 2;
      if (cell[a] >= words[a].value) cell[a] -= words[a].value;
      cell[a] = cell[a] * (a == LAST ? 32 : 1) + (FILTER ? 0 : origin[a]);
    }
  }

  // Adds to one output's sum the terms of the marked cells in a word, which starts at `first`.
  template <bool FILTER>
  DEVICE Value add_word(Value sum, const Index* output, const Index* first, u32 bits) const {
    Index tap[RANK], input[RANK];
#pragma unroll
    for (int a = 0; a < RANK; ++a) tap[a] = FILTER ? first[a] : first[a] - output[a];
#pragma unroll
    for (int a = 0; a < LAST; ++a)
      if (!within(tap[a], p.filter.track[a].cells)) return sum;
    Index start = tap[LAST];
    if (start < 0) bits = start > -32 ? bits >> -start << -start : 0;
    for (; bits && !is_settled(sum); bits &= bits - 1) {
      tap[LAST] = start + __ffs(bits) - 1;
      if (tap[LAST] >= p.filter.track[LAST].cells) break;
#pragma unroll
      for (int a = 0; a < RANK; ++a) input[a] = output[a] + tap[a];
      Value a, b;
      if (read<false>(input, a) && read<true>(tap, b)) sum = sum + a * b;
    }
    return sum;
  }

  // Adds to one output's sum the terms of all marked cells.
  template <bool FILTER>
  DEVICE Value add_marked(Value sum, int output, const Marks& marks) const {
    Index cell[RANK];
    output_cell(output, cell);
#pragma unroll
    for (int a = 0; a < RANK && !FILTER; ++a)
      if (cell[a] > marks.highest[a] || cell[a] + p.filter.track[a].cells <= ~marks.not_lowest[a])
        return sum;
    for (int m = 0; m < WARPS; ++m)
      for (u32 some = marks.summary[m]; some && !is_settled(sum); some &= some - 1) {
        int i = 32 * m + __ffs(some) - 1;
        sum = add_word<FILTER>(sum, cell, marks.firsts[i], marks.words[i]);
      }
    return sum;
  }

  // Looks through one operand's tile, THREADS words at a time. Returns whether all is settled.
  template <bool FILTER>
  DEVICE bool search(Value* sums, Marks& marks) const {
    Index count = product_of(FILTER ? p.filter_words : p.data_words);
    int lane = threadIdx.x % 32, outputs = product_of(p.patch);
    for (Index start = 0; start < count; start += THREADS) {
      word_cell<FILTER>(start + threadIdx.x, marks.firsts[threadIdx.x]);
      marks.clear();
      __syncthreads();
      bool found = false;
#pragma unroll 4
      for (int i = threadIdx.x / 32; i < smaller<Index>(THREADS, count - start); i += WARPS) {
        Index cell[RANK];
        Value value;
        memcpy(cell, marks.firsts[i], sizeof cell);
        cell[LAST] += lane;
        read<FILTER>(cell, value);
        if (exponent_of(value) == NONFINITE) found = true, atomicOr(marks.words + i, 1u << lane);
      }
      if (!__syncthreads_or(found)) continue;
      marks.sum_up();
      __syncthreads();

      bool open = false;
      for (int output = threadIdx.x; output < outputs; output += THREADS) {
        if (!is_settled(sums[output]))
          sums[output] = add_marked<FILTER>(sums[output], output, marks);
        open |= !is_settled(sums[output]);
      }
      if (!__syncthreads_or(open)) return true;
    }
    return false;
  }

  DEVICE void run(Y* y) {
    __shared__ Value sums[MOST_OUTPUTS];  // a thread touches only its own
    __shared__ Marks marks;
    int outputs = product_of(p.patch);
    for (int output = threadIdx.x; output < outputs; output += THREADS) sums[output] = {};
    for (Index term = 0; term < p.terms; ++term) {
      Place place(p.geometry, row, group, column, term);
      data = Corner::of(p.data, place), filter = Corner::of(p.filter, place);
      if (data_note & SPOILT && search<false>(sums, marks)) break;
      if (filter_note & SPOILT && search<true>(sums, marks)) break;
    }
    Corner result = Corner::of(p.result, Place(p.geometry, row, group, column, 0));
    for (int output = threadIdx.x; output < outputs; output += THREADS) {
      Index cell[RANK];
      i64 at;
      output_cell(output, cell);
      if (sums[output] != Value{} && result.find(p.result, cell, at))
        y[at] = convert<Y>(convert<Value>(y[at]) + scaled(p.scalars.alpha, sums[output]));
    }
  }
};

NOTED_KERNEL(fft_repair, THREADS) {
  auto job_of = [&](i64 turn) { return blockIdx.x + turn * p.blocks; };
  auto is_wanted = [&](i64 turn) {
    if (job_of(turn) >= p.jobs) return false;
    Job job(p, x, w, x_notes, w_notes, job_of(turn));
    return ((job.data_note | job.filter_note) & SPOILT) != 0;
  };
  for (i64 first = 0; job_of(first) < p.jobs; first += THREADS) {
    if (!__syncthreads_or(is_wanted(first + threadIdx.x))) continue;
    for (i64 turn = first; turn < first + THREADS; ++turn)
      if (is_wanted(turn)) Job(p, x, w, x_notes, w_notes, job_of(turn)).run(y);
  }
}
