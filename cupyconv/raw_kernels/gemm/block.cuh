// The shape of a block, and its shared memory.
//
// A block holds ROWS x COLUMNS sums. Rows are always filters. Columns are output positions in a
// correlation, and (tap, channel) pairs in a weight gradient. Each warp owns ROW_TILES x
// COLUMN_TILES mma tiles of 16 x 8.
//
// Dynamic shared memory is SLICES slices, SLICE_PITCH units apart, and a *cell* is one unit at the
// same place in every slice. Consecutive cells fall in different banks, so ldmatrix may start at
// any cell: moving to another tap is a mere change of address.
#pragma once
#include "../formats.cuh"

constexpr int WARPS = ROW_WARPS * COLUMN_WARPS, THREADS = 32 * WARPS;
constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS, COLUMNS = 8 * COLUMN_TILES * COLUMN_WARPS;

DEVICE Unit* shared_cells() { return reinterpret_cast<Unit*>(dynamic_shared()); }
DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE int first_row_of_warp() { return warp_id() / COLUMN_WARPS * ROW_TILES * 16; }
DEVICE int first_column_of_warp() { return warp_id() % COLUMN_WARPS * COLUMN_TILES * 8; }
