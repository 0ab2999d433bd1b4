// How the direct kernels cut a problem into patches, and a block's walk over its own.
// tiling.py is the planner's side.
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
  Count threads, tiles, splits;         // the last two for the weight gradient
  i64 split_stride;
  Edges edges;
  Filters w;
  View bias;
};

struct Block {
  const Tiling& tiling;
  int base;  // the address of dynamic shared memory
  InputMover input;
  OutputMover output;
  Digits of_input, of_output;
  int split;

  DEVICE explicit Block(const Tiling& t)
      : tiling(t),
        base(opaque(int(shared_address(dynamic_shared())))),
        input{t.input, int(t.threads), base},
        output{t.output, int(t.threads), base} {
    // Blocks that read the same cells are neighbours, so that they meet in L2.
    int index = blockIdx.x;
    of_output[CHANNEL] = take_patch(index, CHANNEL);
    of_input[CHANNEL] = WEIGHT_GRADIENT ? take(index, t.chunks) : 0;
    of_input[GROUP] = of_output[GROUP] = take_patch(index, GROUP);
    split = index;
    move_to(index);
  }

  DEVICE Index first_group() const { return output.origin(GROUP, of_output); }
  DEVICE Index first_filter() const { return output.origin(CHANNEL, of_output); }
  DEVICE Index first_channel() const { return input.origin(CHANNEL, of_input); }
  DEVICE Index groups() const { return tiling.output.side[GROUP].size; }
  DEVICE Index filters() const { return tiling.output.side[CHANNEL].size; }
  DEVICE Index channels() const { return tiling.input.side[CHANNEL].size; }

  // The bias of a group and a filter of this block, which may overhang.
  DEVICE Value bias_of(const Bias* bias, int group, int filter) const {
    Index g = first_group() + group, f = first_filter() + filter;
    return bias_at(g < groups() && f < filters() ? bias : nullptr, tiling.bias.at(0, g, f));
  }

  // A correlation: calls `prepare()` while each chunk of channels loads, and then `compute()`.
  template <class Prepare, class Compute>
  DEVICE void for_each_chunk(const X* x, Prepare prepare, Compute compute) {
    input.locate(of_input, tiling.edges.boundary), output.locate(of_output, CONSTANT);
    __syncthreads();
#pragma unroll 1
    while (true) {
      input.load(x, of_input, tiling.edges);
      prepare();
      wait_for_patches();
      compute();
      bool last = !InputMover::uses(CHANNEL) || ++of_input[CHANNEL] == tiling.chunks.value;
      if (!last) input.locate(of_input, tiling.edges.boundary);
      __syncthreads();
      if (last) break;
    }
  }

  // A weight gradient: calls `compute()` on each of this split's patches of x and dy.
  template <class Gradient, class Compute>
  DEVICE void for_each_patch(const X* x, const Gradient* dy, Compute compute) {
#pragma unroll 1
    for (int index = split; index < tiling.tiles; index += tiling.splits) {
      move_to(index);
      input.locate(of_input, tiling.edges.boundary), output.locate(of_output, CONSTANT);
      __syncthreads();
      input.load(x, of_input, tiling.edges), output.load(dy, of_output, tiling.edges);
      wait_for_patches();
      compute();
    }
    __syncthreads();
  }

  // Writes this split's share of dw: `sum(group, filter, channel, tap)` for the whole block.
  template <class SumOf>
  DEVICE void write_weights(Y* dw, const Scalars& scalars, SumOf sum) const {
    int count = tiling.groups.value * tiling.filters.value * tiling.chunk.value * TAPS;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += tiling.threads) {
      Tap tap(u32(i) % TAPS);
      int group = u32(i) / TAPS, channel = take(group, tiling.chunk);
      int filter = take(group, tiling.filters);
      Index g = first_group() + group, f = first_filter() + filter, c = first_channel() + channel;
      if (g < groups() && f < filters() && c < channels())
        write(dw + split * tiling.split_stride + tiling.w.at(f, g, c, tap),
              sum(group, filter, channel, tap), scalars);
    }
  }

 private:
  DEVICE int take_patch(int& index, int d) const {
    return OutputMover::uses(d) ? take(index, tiling.patches[d]) : 0;
  }

  DEVICE void move_to(int index) {
#pragma unroll
    for (int d = WIDTH; d >= DEPTH; --d) of_input[d] = of_output[d] = take_patch(index, d);
    of_input[SAMPLE] = of_output[SAMPLE] = index;
  }
};

// N sums on two levels, because equal terms round the same way every time: after CHAIN steps the
// `fresh` sums move into totals. A CHAIN of 0 is a sum too short to need that.
template <class T, int N, class Total = T>
struct Sums {
  T fresh[N] = {};
  Total total[CHAIN ? N : 1] = {};
  int steps = 0;

  DEVICE void start(int i, T bias) {
    if constexpr (CHAIN > 0) total[i] = convert<Total>(bias);
    else fresh[i] = bias;
  }

  DEVICE void end_step() {
    if constexpr (CHAIN > 0) {
      if (CHAIN > 1 && ++steps < CHAIN) return;
      steps = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] = total[i] + convert<Total>(fresh[i]), fresh[i] = T{};
    }
  }

  DEVICE T operator[](int i) const {
    if constexpr (CHAIN > 1) return convert<T>(total[i] + convert<Total>(fresh[i]));
    else return CHAIN ? convert<T>(total[i]) : fresh[i];
  }
};
