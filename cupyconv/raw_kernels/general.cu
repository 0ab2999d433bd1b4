// Any correlation, in any rank and type, as plain nested loops with 64-bit offsets.
//   y[n,g,f,o] = sum over t, c of  w[g,f,c,t] * x[n,g,c, input(o,t)]
// The weight gradient is the same sum with other roles (Correlation.swapped).
// A job is one output. Its terms are shared among a power of two of workers, which interleave
// along every loop; workers in one block add up here, and those in other blocks in finish.cu.
#include "geometry.cuh"
#include "ordered.cuh"
#include "output.cuh"

// What an unshared filter's own position follows. In the order of lowering.Unshared.
enum Unshared { SHARED, BY_OUTPUT, BY_INPUT, BY_TAP };

struct Level {
  Axis axis;
  Divisor outputs;
  Divisor taps;         // BY_TAP: each tap is a job of its own, and is not summed over
  i64 position_stride;  // of the unshared filter, which is y when BY_TAP and otherwise w
  i64 worker_bits;
};

struct Params {
  Scalars scalars;
  Count jobs;
  i64 lane_bits, split_stride;
  Divisor splits, filters, groups;
  Count channels;
  i64 channel_worker_bits;
  Edges edges;
  View x, w, y, bias;
  Level level[RANK];
};

struct Job {
  Taps taps[RANK];
  Index first_tap[RANK], first_channel;  // this worker's share starts here
  AccurateSum<Value> sum;
};

DEVICE Value input_at(const Params& p, const X* x, bool outside) {
  return outside ? p.edges.fill<Value>() : conjugate_if<CONJUGATE_X>(convert<Value>(*x));
}

template <class T>
DEVICE void add_term(AccurateSum<T>& sum, T input, const W* w) {
  T weight = conjugate_if<CONJUGATE_W>(convert<T>(*w));
  if constexpr (ORDER == NDIMAGE) add_in_order(sum.total, input, kept(weight));
  else sum.add(input * weight);
}

// The whole sum of a filter that spans LINE_AXIS alone. x is at the output's place on other axes.
template <class T>
DEVICE void add_line(AccurateSum<T>& sum, const Params& p, const Job& job, const X* x, const W* w) {
  const Axis& axis = p.level[LINE_AXIS].axis;
  auto weight = [&](Index tap) { return convert<T>(w[tap * axis.w_stride]); };
  auto input = [&](int, Index tap) {
    Index cell = job.taps[LINE_AXIS].input + tap;
    if (EXTENDED) cell = source_of(p.edges.boundary, axis.inputs, cell);
    return input_at(p, x + cell * axis.x_stride, !within(cell, axis.inputs));
  };
  Index taps = axis.taps;
  line_sums<1, 1>(&sum.total, taps, symmetry_of(taps, weight), weight, input);
}

// CHANNEL_UNROLL is 0 where there is one channel, and so no loop over them.
template <int A>
DEVICE void add_terms(const Params& p, Job& job, const X* x, const W* w, bool outside = false) {
  if constexpr (ORDER == NDIMAGE_1D && A == RANK) {
    add_line(job.sum, p, job, x, w);
  } else if constexpr (ORDER == NDIMAGE_1D && A == LINE_AXIS) {
    add_terms<A + 1>(p, job, x, w);
  } else if constexpr (A == RANK && CHANNEL_UNROLL == 0) {
    add_term(job.sum, input_at(p, x, outside), w);
  } else if constexpr (A == RANK) {
    int step = 1 << p.channel_worker_bits;
    x = advance(x, p.x.channel, job.first_channel), w = advance(w, p.w.channel, job.first_channel);
#pragma unroll(CHANNEL_UNROLL ? CHANNEL_UNROLL : 1)
    for (Index c = job.first_channel; c < p.channels; c += step) {
      add_term(job.sum, input_at(p, x, outside), w);
      x = advance(x, p.x.channel, step), w = advance(w, p.w.channel, step);
    }
  } else {
    const Level& level = p.level[A];
    const Axis& axis = level.axis;
    const Taps& taps = job.taps[A];
#pragma unroll 1
    for (Index u = job.first_tap[A]; u < taps.count; u += 1 << level.worker_bits) {
      Index input = taps.input + u * axis.input_step;
      if (EXTENDED) input = source_of(p.edges.boundary, axis.inputs, input);
      else if (!FILLED && !within(input, axis.inputs)) continue;
      Index tap = UPSAMPLED ? taps.first + u * axis.tap_step.value : u;
      const W* weights = advance(w, axis.w_stride, tap);
      if (UNSHARED == BY_INPUT) weights = advance(weights, level.position_stride, input);
      add_terms<A + 1>(p, job, advance(x, axis.x_stride, input), weights,
                       FILLED && (outside || !within(input, axis.inputs)));
    }
  }
}

// Removes the lowest `bits` bits from a worker's number, and returns them.
DEVICE int take_bits(int& number, int bits) {
  int low = number & ((1 << bits) - 1);
  number >>= bits;
  return low;
}

KERNEL(general_correlate, THREADS) {
  Index block = blockIdx.x;
  int split = take(block, p.splits), lane_bits = p.lane_bits, slot = threadIdx.x;
  int lane = take_bits(slot, lane_bits), worker = split << lane_bits | lane;
  Index index = block * (THREADS >> lane_bits) + slot;
  bool active = index < p.jobs;

  Job job;
  i64 w_at = 0, y_at = split * p.split_stride;
  Index filter = 0, group = 0;
  if (CHANNELS_FASTEST) filter = take(index, p.filters), group = take(index, p.groups);
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) {
    const Level& level = p.level[a];
    Index output = take(index, level.outputs);
    job.taps[a] = taps_of<UPSAMPLED>(level.axis, output);
    job.first_tap[a] = take_bits(worker, level.worker_bits);
    y_at += output * level.axis.y_stride;
    if (UNSHARED == BY_OUTPUT) w_at += output * level.position_stride;
    if (UNSHARED == BY_TAP) {
      job.first_tap[a] = take(index, level.taps);
      job.taps[a].count = job.first_tap[a] + 1;
      y_at += job.first_tap[a] * level.position_stride;
    }
  }
  if (!CHANNELS_FASTEST) filter = take(index, p.filters), group = take(index, p.groups);
  job.first_channel = worker;
  if (active)
    add_terms<0>(p, job, x + p.x.at(index, group, 0), w + w_at + p.w.at(filter, group, 0));

  auto add = [](Value a, Value b) { return a + b; };
  Value sum = merge_lanes<THREADS>(job.sum.value(), lane, 1 << lane_bits, add);
  if (active && lane == 0)
    write(y + y_at + p.y.at(index, group, filter), sum + bias_at(bias, p.bias.at(0, group, filter)),
          p.scalars);
}
