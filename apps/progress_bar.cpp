#include "progress_bar.h"

#include <fmt/base.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdint>
#include <indicators/progress_bar.hpp>
#include <memory>
#include <string>

namespace nibble {

Progress progress_bar() {
  using Clock = std::chrono::steady_clock;
  struct Shown {
    std::string task;
    int64_t percent = -1;
    std::unique_ptr<indicators::ProgressBar> bar;
    Clock::time_point started = Clock::now();
    Clock::time_point printed = started;
  };
  return [shown = std::make_shared<Shown>()](std::string_view task, int64_t done, int64_t total) {
    namespace option = indicators::option;
    if (task != shown->task) {
      *shown = {std::string(task)};
      if (isatty(STDERR_FILENO)) {
        shown->bar = std::make_unique<indicators::ProgressBar>(
            option::BarWidth{30}, option::PrefixText{shown->task + " "}, option::ShowPercentage{true},
            option::ShowRemainingTime{true}, option::Stream{std::cerr});
      } else {
        fmt::print(stderr, "{}\n", task);
      }
    }
    const int64_t percent = total > 0 ? 100 * done / total : 100;
    if (shown->bar && percent != shown->percent) shown->bar->set_progress(percent);
    shown->percent = percent;
    if (!shown->bar && done > 0 && done < total && Clock::now() - shown->printed >= std::chrono::minutes(1)) {
      shown->printed = Clock::now();
      const std::chrono::duration<double, std::ratio<60>> spent = shown->printed - shown->started;
      fmt::print(stderr, "{}: {}%, {:.0f} min left\n", task, percent, std::ceil(spent.count() * (total - done) / done));
    }
  };
}

}  // namespace nibble
