// Pooling with small windows, unrolled in registers. A thread owns a tile of y and reads the patch
// of x that it needs, once. It reduces each row along the last axis, then rows along the axis
// before, and so on, so overlapping windows share their work.
// That holds for ROUTE too: windows that differ along one axis only, and find their maxima at the
// same place on it, have found the same cell, so their gradients go on together under one code.
// Compiled in, for each axis: WINDOWS, STRIDES, BEFORES and TILES. A gradient's tile is a multiple
// of the stride. Rows of x and y are made of aligned runs of X_VECTOR and Y_VECTOR elements.
#include "pool/reduction.cuh"

constexpr int WINDOW_OF[] = {WINDOWS}, STRIDE_OF[] = {STRIDES}, BEFORE_OF[] = {BEFORES};
constexpr int TILE_OF[] = {TILES};
constexpr int LAST_AXIS = RANK - 1;

// A code has a field of bits for each axis's tap. Its top bit marks a cell that nothing reached.
constexpr u32 NO_CODE = REDUCTION == ROUTE ? 1u << (8 * sizeof(W) - 1) : 0;

DEVICE constexpr int bits_for(int count) { return count > 1 ? 1 + bits_for((count + 1) / 2) : 0; }
DEVICE constexpr int floor_divide(int a, int b) { return (a < 0 ? a - b + 1 : a) / b; }

// One axis of a tile. Cells of x are numbered from STEP times the tile's own number.
template <int A>
struct Span {
  static constexpr int K = WINDOW_OF[A], S = STRIDE_OF[A], P = BEFORE_OF[A], TILE = TILE_OF[A];
  static constexpr int STEP = GRADIENT ? TILE / S : TILE * S;
  static constexpr int FIRST = GRADIENT ? floor_divide(P - K, S) + 1 : -P;
  static constexpr int LAST = GRADIENT ? (TILE - 1 + P) / S : (TILE - 1) * S - P + K - 1;
  static constexpr int INNER = Span<A + 1>::CELLS, CELLS = TILE * INNER;
  static constexpr int SHIFT = Span<A + 1>::BITS, BITS = SHIFT + bits_for(K);

  // The tap that joins cell `to` of y and cell `from` of x, if it is within [0, K).
  DEVICE static constexpr int tap(int to, int from) {
    return GRADIENT ? to + P - from * S : from - to * S + P;
  }
  DEVICE static constexpr bool needs(int from, int count = 1) {
    for (int to = 0; to < TILE; ++to)
      for (int i = from; i < from + count; ++i)
        if (tap(to, i) >= 0 && tap(to, i) < K) return true;
    return false;
  }
};
template <>
struct Span<RANK> {
  static constexpr int CELLS = 1, BITS = 0;
};
using Row = Span<LAST_AXIS>;

struct Cursor {
  i64 x, w;  // addresses
  bool inside;
};

// Loads the needed cells among [AT, AT + WIDTH) of a row, in the narrowest aligned access.
template <int AT, int WIDTH, class T>
DEVICE void load_run(T* row, i64 address, i64 stride, Index first, Index size, bool inside,
                     u64 fill) {
  constexpr int HALF = WIDTH / 2;
  constexpr bool TOO_WIDE = WIDTH * sizeof(T) > 16 || WIDTH > X_VECTOR;
  if constexpr (TOO_WIDE || (WIDTH > 1 && !(Row::needs(AT, HALF) && Row::needs(AT + HALF, HALF)))) {
    load_run<AT, HALF>(row, address, stride, first, size, inside, fill);
    load_run<AT + HALF, HALF>(row, address, stride, first, size, inside, fill);
  } else if constexpr (Row::needs(AT, WIDTH)) {
    // A tile exists only where its first run does.
    bool present = inside && ((AT == 0 && !GRADIENT && Row::P == 0) || within(first + AT, size));
    u32 words[4];
    load_if<WIDTH * sizeof(T)>(present, address + AT * stride * i64(sizeof(T)), words, fill);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      if (AT + i >= Row::FIRST && AT + i <= Row::LAST)
        memcpy(&row[AT + i - Row::FIRST], (char*)words + i * sizeof(T), sizeof(T));
  }
}

template <class T>
DEVICE void load_row(T* row, i64 address, i64 stride, Index first, Index size, bool inside,
                     u64 fill) {
  if (UNIT_STRIDE) stride = 1;
  if constexpr (Row::FIRST < 0)
    load_run<-(1 << bits_for(-Row::FIRST)), 1 << bits_for(-Row::FIRST)>(row, address, stride, first,
                                                                        size, inside, fill);
  load_run<0, 1 << bits_for(Row::LAST + 1)>(row, address, stride, first, size, inside, fill);
}

template <class T>
DEVICE T maximum(T best, T later) {
  if constexpr (same<T, float> && ARCH >= 80) return max_or_nan(best, later);
  else return beats(later, best) ? later : best;
}

template <int A>
DEVICE void absorb(Cell& into, Cell from, int tap) {
  using Axis = Span<A>;
  // Forward the taps arrive in rising order, and in a gradient in falling order.
  bool first = GRADIENT ? tap + Axis::S >= Axis::K : tap == 0;
  u32 field = tap << Axis::SHIFT, mask = (1u << Axis::BITS) - (1u << Axis::SHIFT);
  if constexpr (Axis::K == 1) {
    into = from;
  } else if constexpr (REDUCTION == MAX) {
    into.value = first ? from.value : maximum(into.value, from.value);
  } else if constexpr (COMPARES) {
    if (first || beats(from.value, into.value)) into = {from.value, from.code + field};
  } else if (REDUCTION != ROUTE || (from.code & (mask | NO_CODE)) == field) {
    into = {first ? from.value : Number(into.value + from.value), from.code};
  }
}

// Turns this axis's sums into averages.
template <int A>
DEVICE void average(const Params& p, Cell* cells, Index window) {
  if constexpr (AVERAGE != NO_AVERAGE && Span<A>::K > 1) {
    using Real = RealOf<Number>;
    Real share = 1 / (AVERAGE == WHOLE ? Real(Span<A>::K) : cells_counted(p.line[A], window));
#pragma unroll
    for (int i = 0; i < Span<A>::INNER; ++i) cells[i].value = cells[i].value * share;
  }
}

template <int A>
DEVICE void reduce(const Params& p, const Index* tile, Cursor at, Cell* cells) {
  using Axis = Span<A>;
  const Line& line = p.line[A];
  Index first = tile[A] * Axis::STEP;
  X values[Row::LAST - Row::FIRST + 1];
  W codes[Row::LAST - Row::FIRST + 1];
  if constexpr (A == LAST_AXIS) {
    load_row(values, at.x, line.x_stride, first, line.sources, at.inside, FILL);
    if constexpr (REDUCTION == ROUTE)
      load_row(codes, at.w, line.w_stride, first, line.sources, at.inside, ~0ull);
  }
#pragma unroll
  for (int i = 0; i < Axis::CELLS; ++i) cells[i] = {Number{}, NO_CODE};
#pragma unroll
  for (int from = Axis::FIRST; from <= Axis::LAST; ++from) {
    if (!Axis::needs(from)) continue;
    Cell part[Axis::INNER];
    if constexpr (A == LAST_AXIS) {
      part[0] = {convert<Number>(values[from - Row::FIRST]), 0};
      if constexpr (REDUCTION == ROUTE) part[0].code = codes[from - Row::FIRST];
    } else {
      bool whole_axis = Axis::K == 1 && Axis::S == 1 && Axis::TILE == 1;
      Cursor inner = {at.x + from * line.x_stride * i64(sizeof(X)),
                      at.w + from * line.w_stride * i64(sizeof(W)),
                      at.inside && (whole_axis || within(first + from, line.sources))};
      reduce<A + 1>(p, tile, inner, part);
    }
    if (GRADIENT) average<A>(p, part, first + from);
#pragma unroll
    for (int to = 0; to < Axis::TILE; ++to) {
      int tap = Axis::tap(to, from);
      if (tap < 0 || tap >= Axis::K) continue;
#pragma unroll
      for (int i = 0; i < Axis::INNER; ++i) absorb<A>(cells[to * Axis::INNER + i], part[i], tap);
    }
  }
#pragma unroll
  for (int to = 0; to < Axis::TILE && !GRADIENT; ++to)
    average<A>(p, cells + to * Axis::INNER, tile[A] * Axis::TILE + to);
}

// The code of the first tap of window `to` that is not padding.
template <int A>
DEVICE u32 first_inside(const Index* tile, int to) {
  using Axis = Span<A>;
  if (to * Axis::S >= Axis::P) return 0;
  return larger<Index>(Axis::P - (tile[A] * Axis::TILE + to) * Axis::S, 0) << Axis::SHIFT;
}

// Padding is loaded as the lowest value, and must not win a window that holds nothing higher.
DEVICE Y result_of(Cell cell, u32 first_code) {
  if constexpr (REDUCTION == ARGMAX) {
    u64 fill = FILL;
    X lowest;
    memcpy(&lowest, &fill, sizeof(X));
    return convert<Y>(first_code && !beats(cell.value, convert<Number>(lowest)) ? first_code
                                                                                : cell.code);
  } else {
    return convert<Y>(cell.value);
  }
}

struct alignas(Y_VECTOR * sizeof(Y)) Run {
  Y cells[Y_VECTOR];
};

template <int A>
DEVICE void store(const Params& p, const Index* tile, const Cell* cells, Y* y, u32 first_code) {
  using Axis = Span<A>;
  const Line& line = p.line[A];
#pragma unroll
  for (int to = 0; to < Axis::TILE; to += A == LAST_AXIS ? Y_VECTOR : 1) {
    if (to > 0 && tile[A] * Axis::TILE + to >= line.targets) break;
    if constexpr (A == LAST_AXIS) {
      Run run;
#pragma unroll
      for (int i = 0; i < Y_VECTOR; ++i)
        run.cells[i] = result_of(cells[to + i], first_code + first_inside<A>(tile, to + i));
      *(Run*)(y + to * (Y_VECTOR > 1 ? 1 : line.y_stride)) = run;
    } else {
      store<A + 1>(p, tile, cells + to * Axis::INNER, y + to * line.y_stride,
                   first_code + first_inside<A>(tile, to));
    }
  }
}

// Finds the thread's tile, and moves the three arrays to its first cells.
template <int A>
DEVICE void locate(const Params& p, Index job, Index* tile, const X*& x, const W*& w, Y*& y) {
  const Line& line = p.line[A];
  tile[A] = A ? take(job, line.jobs) : job;
  x = advance(x, line.x_stride * Span<A>::STEP, tile[A]);
  if (REDUCTION == ROUTE) w = advance(w, line.w_stride * Span<A>::STEP, tile[A]);
  y = advance(y, line.y_stride * Span<A>::TILE, tile[A]);
  if constexpr (A > 0) locate<A - 1>(p, job, tile, x, w, y);
}

KERNEL(pool_tiles, THREADS, BLOCKS_PER_SM) {
  Index job = Index(blockIdx.x) * THREADS + int(threadIdx.x), tile[RANK];
  if (job >= p.jobs) return;
  const X* source = x;
  const W* codes = w;
  Y* target = y;
  locate<LAST_AXIS>(p, job, tile, source, codes, target);
  Cell cells[Span<0>::CELLS];
  reduce<0>(p, tile, {i64(source), i64(codes), true}, cells);
  store<0>(p, tile, cells, target, 0);
}
