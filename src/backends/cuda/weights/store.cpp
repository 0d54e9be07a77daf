#include "backends/cuda/weights/store.h"

#include <algorithm>
#include <cstring>

#include "backends/cuda/weights/pack.h"
#include "core/faults.h"
#include "core/parallel.h"

namespace nibble::cuda {
namespace {

std::vector<const Weight*> weights_of(const Program& program) {
  std::vector<const Weight*> weights;
  const auto add = [&](const SharedWeight& weight) {
    if (std::ranges::find(weights, weight.get()) == weights.end()) weights.push_back(weight.get());
  };
  for (const Op& op : program.ops) std::ranges::for_each(nibble::weights_of(op), add);
  return weights;
}

// Whole bands, enough of them to keep the bus busy.
int64_t piece_rows(const Weight& weight) {
  constexpr int64_t kPieceBytes = 16 << 20;
  const int64_t band_bytes = kBandRows * info(weight.format).bytes(weight.cols());
  return std::min(weight.rows(), std::max<int64_t>(1, kPieceBytes / band_bytes) * kBandRows);
}

void inject_faults(const Matrix& matrix, int64_t rows, uint8_t* bytes) {
  const int64_t superblock = info(matrix.format).bytes(256), row_bytes = matrix.row_bytes();
  for (int64_t row = 0; row < rows; ++row) {
    uint8_t* start = bytes + row * row_bytes;
    if (injected("swapped_superblocks") && matrix.cols >= 3 * 256) {
      std::swap_ranges(start + superblock, start + 2 * superblock, start + 2 * superblock);
    }
    if (injected("tile_index_bit") && (row ^ kTileRows) < row) {
      std::swap_ranges(start, start + row_bytes, bytes + (row ^ kTileRows) * row_bytes);
    }
  }
}

// Moves matrices to the device piece by piece: while one piece crosses the bus, all cores read the next.
class Uploader {
 public:
  Uploader(uint8_t* landing, int64_t piece_bytes)
      : landing_(landing), pieces_{{PinnedArray<uint8_t>(piece_bytes)}, {PinnedArray<uint8_t>(piece_bytes)}} {}
  ~Uploader() { cudaStreamSynchronize(stream_); }

  void upload(const Matrix& matrix, int64_t piece_rows, const PackedMatrix& packed) {
    for (int64_t row = 0; row < matrix.rows; row += piece_rows) {
      const int64_t rows = std::min(piece_rows, matrix.rows - row), bytes = rows * matrix.row_bytes();
      const Piece& piece = pieces_[count_++ % 2];
      check(cudaEventSynchronize(piece.copied));
      parallel_for(bytes, 1 << 20, [&](int64_t begin, int64_t end) {
        std::memcpy(piece.bytes.get() + begin, matrix.row(row) + begin, end - begin);
      });
      if (NIBBLE_FAULTS) inject_faults(matrix, rows, piece.bytes.get());
      check(cudaMemcpyAsync(landing_, piece.bytes.get(), bytes, cudaMemcpyHostToDevice, stream_));
      check(cudaEventRecord(piece.copied, stream_));
      pack_rows(matrix.format, landing_, row, rows, matrix.cols, packed, stream_);
    }
  }

 private:
  struct Piece {
    PinnedArray<uint8_t> bytes;
    Event copied;
  };

  Stream stream_;
  uint8_t* landing_;
  Piece pieces_[2];
  int count_ = 0;
};

}  // namespace

WeightStore::WeightStore(const Program& program, Arena& arena, const Progress& progress) {
  const std::vector<const Weight*> weights = weights_of(program);
  int64_t piece_bytes = 0, total = 0, done = 0;
  for (const Weight* weight : weights) {
    piece_bytes = std::max(piece_bytes, piece_rows(*weight) * info(weight->format).bytes(weight->cols()));
    total += weight->bytes();
  }
  auto* landing = arena.take<uint8_t>(piece_bytes);
  std::map<Format, const uint8_t*> codebooks;
  std::optional<Uploader> uploader;
  if (!arena.planning() && !weights.empty()) uploader.emplace(landing, piece_bytes);

  for (const Weight* weight : weights) {
    Matrix matrix = uploader ? weight->load() : Matrix{};
    PackedMatrix& packed = matrices_[weight];
    packed = describe_packed(weight->format, weight->rows(), weight->cols(), matrix.header);
    packed.tiles = arena.take<uint8_t>(packed.bytes(), &MemoryPlan::weight_bytes);
    if (const std::span<const uint8_t> codebook = codebook_of(weight->format); !codebook.empty()) {
      const auto [place, is_new] = codebooks.try_emplace(weight->format);
      if (is_new) place->second = arena.upload(std::vector(codebook.begin(), codebook.end()));
      packed.codebook = place->second;
    }
    if (weight->format == Format::kFp8) {
      matrix.row_scales.resize(round_up(packed.rows, kBandRows), 1);
      packed.row_scales = arena.upload(matrix.row_scales);
    }
    if (!uploader) continue;
    uploader->upload(matrix, piece_rows(*weight), packed);
    if (progress) progress("loading", done += weight->bytes(), total);
  }
}

}  // namespace nibble::cuda
