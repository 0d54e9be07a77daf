#include "quantize/quantize.h"

#include <fmt/format.h>

#include "api/hub_options.h"
#include "api/options.h"
#include "api/write_model.h"
#include "io/file.h"
#include "models/open.h"

namespace nibble {

std::string quantize(const QuantizeJob& job, const Progress& progress) {
  // All of this comes before any download.
  const QuantizeOptions options{
      .type = job.type,
      .bits = job.bits,
      .calibration_text = job.calibration_text,
      .calibrate = job.calibrate,
      .calibration_tokens = job.calibration_tokens.value_or(QuantizeOptions().calibration_tokens),
      .device = device_named(job.device),
      .work_folder = job.work_folder.value_or(job.output + ".work")};
  check_options(options);
  if (!options.calibrates() && (job.calibration_tokens || job.work_folder)) {
    throw InvalidInput("--calibration-tokens and --work-dir only apply to a calibration; add --calibrate or drop them");
  }
  if (job.split_bytes < 0)
    throw InvalidInput("split_bytes is {}, but must be positive, or 0 for one file", job.split_bytes);
  check_output(job.output, job.source);
  if (options.calibrates()) OutputFile{job.output};  // Throws now what writing would throw much later.

  Checkpoint source = open_checkpoint(job.source, hub_options_from_environment(), progress);
  const PlannedModel model = quantize(std::move(source), options, progress);
  std::string report = write_model(model, job.output, job.split_bytes, job.source, progress);
  if (!model.calibration) return report;
  if (!job.work_folder) model.clear_work();
  return report +
         fmt::format("calibrated on {} tokens of {} text{}\n", model.calibration->tokens, model.calibration->origin,
                     model.calibration->tokens < options.calibration_tokens ? "; a longer one would do better" : "");
}

}  // namespace nibble
