// The sum over terms on tensor cores from sm_80 on, for many rows and columns. One mma step takes
// four complex terms as eight real ones, and gives either the real or the imaginary parts of 16 x 8
// sums. Spectra move in units of 16 bytes, which hold one or two frequencies. A warp owns 32 x 16
// sums of one unit, and a block has UNITS neighbouring ones, because L2 serves only so many
// requests a second, however small they are.
#include "formats.cuh"
#include "spectral/spectra.cuh"

constexpr int FREQUENCIES = sizeof(Unit) / sizeof(Spectrum);
constexpr int UNITS = 4, ROWS = 32, COLUMNS = 16 * COLUMN_WARPS, LINES = ROWS + COLUMNS;
constexpr int THREADS = 32 * UNITS * COLUMN_WARPS;
constexpr int STEP_UNITS = 4 * UNITS * LINES, STAGE_UNITS = STEPS * STEP_UNITS;
constexpr int SUM_PITCH = ROWS * COLUMNS + 8 / UNITS;  // staggers the units over the banks

struct alignas(16) Cell {
  Spectrum at[FREQUENCIES];
};

// Where a step keeps a unit. Neighbours in memory stay in one row of the banks, or they would be
// fetched one by one; within it they are shuffled, so that a warp finds its own in different banks.
DEVICE int slot(int term, int line, int unit) {
  u32 first = (line * 4 + term) * UNITS;
  return first + (unit ^ first / 8 % UNITS);
}

struct Sums {
  Sum at[FREQUENCIES][2][2][2][4] = {};  // frequency, row tile, column tile, part, fragment

  DEVICE void add_step(const Cell* data, const Cell* filters) {
    Cell a[2][2], b[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i / 2][i % 2] = data[slot(0, 8 * i, 0)];
#pragma unroll
    for (int j = 0; j < 2; ++j) b[j] = filters[slot(0, 8 * j, 0)];
#pragma unroll
    for (int f = 0; f < FREQUENCIES; ++f) {
      Operand left[8], right[8];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Spectrum top = a[i][0].at[f], bottom = a[i][1].at[f], filter = b[i].at[f];
        Operand *l = left + 4 * i, *r = right + 4 * i;
        l[0] = top.re, l[1] = bottom.re, l[2] = top.im, l[3] = bottom.im;
        r[0] = filter.re, r[1] = filter.im, r[2] = -filter.im, r[3] = filter.re;
      }
      u32 left_words[Format::PLANES][8], right_words[Format::PLANES][8];
      Format::encode<true, false, false>(left, left_words);
      Format::encode<false, false, false>(right, right_words);
#pragma unroll
      for (int tile = 0; tile < 8; ++tile) {
        u32 l[Format::PLANES][4], r[Format::PLANES][2];
#pragma unroll
        for (int plane = 0; plane < Format::PLANES; ++plane) {
          memcpy(l[plane], left_words[plane] + tile / 4 * 4, sizeof l[plane]);
          memcpy(r[plane], right_words[plane] + tile % 4 * 2, sizeof r[plane]);
        }
        // Tensor cores truncate float32 sums, so those are added outside them.
        Sum *sum = at[f][tile / 4][tile / 2 % 2][tile % 2], step[4] = {};
        Format::multiply(SHORT_CHAINS ? step : sum, l, r);
#pragma unroll
        for (int k = 0; k < 4 && SHORT_CHAINS; ++k) sum[k] += step[k];
      }
    }
  }
};

KERNEL(fft_tensor_product, THREADS, BLOCKS_PER_SM) {
  Index group = blockIdx.x;
  Index column = take(group, p.column_parts) * COLUMNS, row = take(group, p.row_parts) * ROWS;
  Index frequency = take(group, p.spots) * (UNITS * FREQUENCIES);
  Cell* cells = (Cell*)dynamic_shared();
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, unit = warp % UNITS;
  int warp_column = warp / UNITS * 16;

  // A thread copies one unit of every fourth term, in a few lines.
  constexpr int AT_ONCE = THREADS / (4 * UNITS);
  int own_unit = threadIdx.x % UNITS, own_term = threadIdx.x / UNITS % 4;
  int own_line = threadIdx.x / (4 * UNITS);
  frequency += own_unit * FREQUENCIES;
  auto fetch = [&](Index first, Cell* stage) {
#pragma unroll
    for (int i = 0; i < LINES / AT_ONCE; ++i) {
      int line = own_line + i * AT_ONCE;
      const Spectrum* from = i < ROWS / AT_ONCE ? x + p.data_at(group, row + line)
                                                : w + p.filter_at(group, column + line - ROWS);
      from += (first + own_term) * p.pitch + frequency;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        Cell* to = stage + slot(own_term, own_line, own_unit) + i * THREADS + step * STEP_UNITS;
        const Cell* source = (const Cell*)(from + 4 * step * p.pitch);
        bool present = first + own_term + 4 * step < p.terms && frequency < p.pitch;
        copy_async(shared_address(to), source, present);
      }
    }
  };

  // Each CHAIN terms are added to the sums in memory, so that no chain of additions grows long.
  for (Index start = 0; start < p.terms; start += CHAIN) {
    Index end = smaller<Index>(start + CHAIN, p.terms);
    Sums sums;
    Cell *stage = cells, *next = cells + STAGE_UNITS;
    fetch(start, stage);
    for (Index first = start; first < end; first += 4 * STEPS) {
      wait_for_copies();
      __syncthreads();
      if (first + 4 * STEPS < end) fetch(first + 4 * STEPS, next);
      const Cell* own = stage + slot(lane % 4, lane / 4, unit);
#pragma unroll 1
      for (int term = 0; term < smaller<Index>(4 * STEPS, end - first);
           term += 4, own += STEP_UNITS)
        sums.add_step(own, own + (ROWS + warp_column) * 4 * UNITS);
      Cell* used = stage;
      stage = next, next = used;
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      Cell cell;
#pragma unroll
      for (int f = 0; f < FREQUENCIES; ++f) {
        auto& parts = sums.at[f][i / 8][i / 4 % 2];
        cell.at[f] = {parts[0][i % 4], parts[1][i % 4]};
      }
      cells[unit * SUM_PITCH + (warp / UNITS * 16 + i) * 32 + lane] = cell;
    }
    __syncthreads();
#pragma unroll 4
    for (u32 at = threadIdx.x / UNITS; at < ROWS * COLUMNS; at += THREADS / UNITS) {
      u32 owner = at / 512, i = at / 32 % 16;
      Index r = row + (i / 8 * 16 + i / 2 % 2 * 8 + at / 4 % 8);
      Index c = column + (owner * 16 + i / 4 % 2 * 8 + at % 4 * 2 + i % 2);
      if (r >= p.rows || c >= p.columns || frequency >= p.pitch) continue;
      Cell cell = cells[own_unit * SUM_PITCH + at];
      Cell* to = (Cell*)(y + p.sum_at(group, r, c) + frequency);
#pragma unroll
      for (int f = 0; f < FREQUENCIES && start > 0; ++f) cell.at[f] = cell.at[f] + to->at[f];
      *to = cell;
    }
    __syncthreads();
  }
}
