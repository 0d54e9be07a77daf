#include "quantize/calibrated.h"

#include <algorithm>
#include <map>

#include "quantize/shared_input.h"

namespace nibble {
namespace {

Weight divided_vector(const Weight& vector, std::vector<float> divisors) {
  for (float& divisor : divisors) divisor = 1 / divisor;
  Weight result = resident(vector.name, rescaled(vector.load(), divisors));
  result.shape = vector.shape;
  return result;
}

// From the last input to the first, because a fold changes the rows of an earlier matrix.
Checkpoint encode_block(const Calibration& calibration, const std::vector<Moments>& inputs,
                        const std::vector<Assignment>& assignments, const std::function<void(const Weight&)>& report) {
  Checkpoint encoded;
  std::map<std::string, std::vector<float>> row_divisors;
  for (auto moments = inputs.rbegin(); moments != inputs.rend(); ++moments) {
    const SharedInput input(calibration, *moments);
    for (const std::string& name : moments->matrices) {
      const Format format = assignment_of(name, assignments).format;
      encoded.tensors.push_back(
          resident(name, input.encode(*calibration.source.find(name), format, row_divisors[name])));
      report(encoded.tensors.back());
    }
    for (const std::string& name : input.fold().tensors) {
      if (assignment_of(name, assignments).tensor.role == TensorSpec::Role::kMatrix) {
        row_divisors[name] = input.fold().divisors;
      } else {
        encoded.tensors.push_back(divided_vector(*calibration.source.find(name), input.fold().divisors));
      }
    }
  }
  return encoded;
}

}  // namespace

std::vector<Weight> encode_blocks(const Calibration& calibration, const std::vector<Assignment>& assignments) {
  const auto piece = [](int block) { return "block-" + std::to_string(block); };
  std::vector<WorkFolder> folders;  // A block is kept under its own formats, so files of other sizes may share it.
  int64_t total = 0;
  int64_t bytes = 0;
  for (int block = 0; block < calibration.blocks(); ++block) {
    std::vector<Weight> matrices;
    std::string formats;
    for (const Moments& moments : read_moments(calibration, block)) {
      for (const std::string& name : moments.matrices) {
        const auto& [tensor, wanted, format, super_weight] = assignment_of(name, assignments);
        matrices.push_back({name, format, tensor.shape});
        formats.append(info(format).name).append(" ");
      }
    }
    if (folders.emplace_back(calibration.work.with(formats)).has(piece(block))) continue;
    for (const Weight& matrix : matrices) {
      total += matrix.rows() * matrix.cols();
      bytes += matrix.bytes();
    }
  }
  calibration.work.require_space(bytes);

  std::vector<Weight> tensors;
  int64_t done = 0;
  const auto report = [&](const Weight& matrix) {
    calibration.progress("Quantising", done += matrix.rows() * matrix.cols(), total);
  };
  for (int block = 0; const WorkFolder& folder : folders) {
    if (!folder.has(piece(block))) {
      folder.write(piece(block), encode_block(calibration, read_moments(calibration, block), assignments, report));
    }
    std::ranges::move(folder.read(piece(block++)).tensors, std::back_inserter(tensors));
  }
  return tensors;
}

}  // namespace nibble
