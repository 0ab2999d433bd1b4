// How the direct kernels cut a problem into patches, and a block's walk over its own.
// tiling.py is the planner's side.
//
// A block keeps to some groups and filters, and takes one patch of positions, or if it PERSISTS
// every `splits`-th. A *stage* loads one patch of x, for one chunk of channels. A CHUNKED
// correlation takes several chunks in turn, and a weight gradient keeps to one. With two BUFFERS,
// the next stage loads during this one.
#pragma once
#include "patch.cuh"

using InputMover = Mover<X, Cell, EXTENDED, FILLED, INPUT_PATCH>;
// The patch of y: sums on their way out, or the dy of a weight gradient, which is passed as w.
using OutputCell = OUTPUT_CELL_TYPE;
using OutputMover = Mover<Either<WEIGHT_GRADIENT, W, Y>, OutputCell, false, false, OUTPUT_PATCH>;

struct Tiling {
  Patch input, output;
  Divisor patches[DIMENSIONS];          // along each dimension of y
  Divisor chunks;                       // along the channels of x
  SmallDivisor chunk, groups, filters;  // in one patch
  Count threads, all_patches, splits;
  Count buffer_bytes;  // a buffer holds both patches, and then their tables
  i64 split_stride;
  Edges edges;
  Filters w;
  View bias;
};

// Sums that start before the first stage would otherwise hold their registers while it loads.
constexpr bool STARTS_ONCE = CHUNKED && !PERSISTS;

struct Stage {
  int patch, chunk, buffer;  // the last in bytes from the first buffer
};

struct Block {
  const Tiling& tiling;
  int base;  // the address of dynamic shared memory
  InputMover input;
  OutputMover output;
  int filter_block, group_block;
  Stage first;

  DEVICE explicit Block(const Tiling& t)
      : tiling(t),
        base(opaque(int(shared_address(dynamic_shared())))),
        input{t.input, int(t.threads), base},
        output{t.output, int(t.threads), base} {
    // Blocks that read the same cells are neighbours, so that they meet in L2.
    int index = blockIdx.x;
    filter_block = take_patch(index, CHANNEL);
    int chunk = WEIGHT_GRADIENT ? take(index, t.chunks) : 0;
    group_block = take_patch(index, GROUP);
    first = {index, chunk, 0};
  }

  DEVICE Index first_group() const { return group_block * tiling.groups.value; }
  DEVICE Index first_filter() const { return filter_block * tiling.filters.value; }
  DEVICE Index groups() const { return tiling.output.side[GROUP].size; }
  DEVICE Index filters() const { return tiling.output.side[CHANNEL].size; }
  DEVICE Index channels() const { return tiling.input.side[CHANNEL].size; }

  // The bias of a group and a filter of this block, which may overhang.
  DEVICE Value bias_of(const Bias* bias, int group, int filter) const {
    Index g = first_group() + group, f = first_filter() + filter;
    return bias_at(g < groups() && f < filters() ? bias : nullptr, tiling.bias.at(0, g, f));
  }

  // Calls `prepare(stage)` before it waits for each stage, and then `compute(stage)`.
  template <class Prepare, class Compute>
  DEVICE void for_each_stage(const X* x, const W* dy, Prepare prepare, Compute compute) const {
    Stage loading = first, computing = first;
#pragma unroll 1
    for (bool primed = BUFFERS == 1; computing.patch < tiling.all_patches; primed = true) {
      bool loads = BUFFERS == 1 || loading.patch < tiling.all_patches;
      Digits of_x = digits(loading, loading.chunk), of_y = digits(loading, filter_block);
      // Each buffer's table lasts for a patch, unless its last chunk is short.
      bool lasts = CHUNKED && loading.chunk >= BUFFERS &&
                   (loading.chunk + 1) * tiling.chunk.value <= channels();
      if (loads && !lasts) {
        input.in(loading.buffer).locate(of_x, tiling.edges.boundary);
        if (WEIGHT_GRADIENT) output.in(loading.buffer).locate(of_y, CONSTANT);
      }
      if (BUFFERS == 2 && primed) prepare(computing);
      if (BUFFERS == 2) wait_for_patches();
      else __syncthreads();
      if (loads) {
        input.in(loading.buffer).load(x, of_x, tiling.edges);
        load_gradient(output.in(loading.buffer), dy, of_y);
      }
      if (BUFFERS == 1) prepare(computing), wait_for_patches();
      if (primed) compute(computing);
      if (!PERSISTS && primed && ends_patch(computing)) break;
      computing = BUFFERS == 2 ? loading : next(loading);
      loading = next(loading);
    }
  }

  DEVICE bool starts_patch(Stage stage) const { return !CHUNKED || stage.chunk == 0; }

  DEVICE bool ends_patch(Stage stage) const {
    return !CHUNKED || stage.chunk + 1 == tiling.chunks.value;
  }

  // Writes a correlation's patch. `spill(mover, digits)` puts the sums where the stage's x was, and
  // ends with a barrier.
  template <class Result, class Spill>
  DEVICE void write_patch(Result* y, const Scalars& scalars, Stage stage, Spill spill) const {
    OutputMover mover = output.in(stage.buffer);
    Digits of_y = digits(stage, filter_block);
    mover.locate(of_y, CONSTANT);
    __syncthreads();
    spill(mover, of_y);
    mover.store(y, of_y, scalars);
  }

  // Writes this split's share of dw, N filters at a time, which then share their index arithmetic.
  // `add(sums, group, filter, channel, tap)` finds their gradients.
  template <int N, class Add>
  DEVICE void write_weights(Y* dw, const Scalars& scalars, Add add) const {
    int count = u32(tiling.groups.value * tiling.filters.value) / N * tiling.chunk.value * TAPS;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += tiling.threads) {
      Tap tap(u32(i) % TAPS);
      int rest = u32(i) / TAPS, channel = take(rest, tiling.chunk);
      int group = rest * N, filter = take(group, tiling.filters);
      Index g = first_group() + group, f = first_filter() + filter;
      Index c = first.chunk * tiling.chunk.value + channel;
      if (g >= groups() || c >= channels()) continue;
      Value sums[N] = {};
      add(sums, group, filter, channel, tap);
      Y* to = dw + first.patch * tiling.split_stride + tiling.w.at(f, g, c, tap);
#pragma unroll
      for (int j = 0; j < N; ++j)
        if (f + j < filters()) write(advance(to, tiling.w.view.outer, j), sums[j], scalars);
    }
  }

 private:
  DEVICE int take_patch(int& index, int d) const {
    return OutputMover::uses(d) ? take(index, tiling.patches[d]) : 0;
  }

  DEVICE Digits digits(Stage stage, int channel) const {
    Digits digits = {{0, group_block, channel}};
#pragma unroll
    for (int d = WIDTH; d >= DEPTH; --d) digits.at[d] = take_patch(stage.patch, d);
    digits.at[SAMPLE] = stage.patch;
    return digits;
  }

  DEVICE Stage next(Stage stage) const {
    int buffer = BUFFERS == 2 ? tiling.buffer_bytes - stage.buffer : 0;
    if (!ends_patch(stage)) return {stage.patch, stage.chunk + 1, buffer};
    return {stage.patch + int(tiling.splits), first.chunk, buffer};
  }

  template <class GradientMover>
  DEVICE void load_gradient(GradientMover mover, const W* dy, const Digits& of_y) const {
    if constexpr (WEIGHT_GRADIENT) mover.load(dy, of_y, tiling.edges);
  }
};
