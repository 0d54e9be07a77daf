#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "backends/cuda/weights/packed.h"

namespace nibble::cuda {

// Whether tiles of this kind need a table.
bool looks_up(Format tile_format);

// Everything about a packed matrix but its pointers.
PackedMatrix describe_packed(Format format, int rows, int cols, const Header& header);

// What PackedMatrix::codebook must point to; empty for most formats.
std::span<const uint8_t> codebook_of(Format format);

// Enqueues the packing of `rows` rows from `first_row` on, the start of a band. `source` holds those rows in their
// file layout, on the device.
void pack_rows(Format format, const uint8_t* source, int first_row, int rows, int cols, const PackedMatrix& packed,
               cudaStream_t stream);

}  // namespace nibble::cuda
