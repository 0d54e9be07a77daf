#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "nibble/nibble.hpp"

namespace nibble::python {

// An answer that is generated on a thread of its own, which never needs the interpreter's lock. So the pace of Python
// code, the reader's or any other, does not hold the device up. Destruction cancels it.
class Stream {
 public:
  Stream(std::shared_ptr<Session> session, std::vector<int32_t> prompt, AnswerOptions options)
      : session_(std::move(session)),
        prompt_(std::move(prompt)),
        options_(std::move(options)),
        thread_([this](const std::stop_token& stop) { generate(stop); }) {}

  // Whether the answer ended, or with `or_text` had unread text, in time.
  bool wait(std::chrono::milliseconds time, bool or_text) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, time, [&] { return answer_ || failure_ || (or_text && !unread_.empty()); });
  }

  std::optional<std::string> take_text() {
    const std::scoped_lock lock(mutex_);
    if (unread_.empty()) return std::nullopt;
    std::string text = std::move(unread_.front());
    unread_.pop_front();
    return text;
  }

  // Once it has ended. Throws what ended it, if that was a failure.
  const Answer& answer() const {
    if (!answer_) std::rethrow_exception(failure_);
    return *answer_;
  }

  void cancel() { thread_.request_stop(); }

  // The slow part of destruction: it waits for the step in progress, and may be the last to hold the session.
  void finish() {
    thread_ = {};
    session_.reset();
  }

  // Ends every stream for good. One that a daemon thread holds would otherwise run on while static objects go.
  static void end_all() {
    ending_ = true;
    const std::scoped_lock none_runs(running_);
  }

 private:
  template <typename Change>
  void publish(const Change& change) {
    {
      const std::scoped_lock lock(mutex_);
      change();
    }
    changed_.notify_all();
  }

  void generate(const std::stop_token& stop) {
    options_.on_text = [this](const std::string& text) { publish([&] { unread_.push_back(text); }); };
    options_.cancelled = [stop] { return stop.stop_requested() || ending_; };
    const std::shared_lock runs(running_);
    if (ending_) return;
    try {
      Answer answer = session_->generate(prompt_, options_);
      publish([&] { answer_ = std::move(answer); });
    } catch (...) {
      publish([&] { failure_ = std::current_exception(); });
    }
  }

  static inline std::atomic<bool> ending_ = false;
  static inline std::shared_mutex running_;

  std::shared_ptr<Session> session_;
  std::vector<int32_t> prompt_;
  AnswerOptions options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> unread_;
  std::optional<Answer> answer_;
  std::exception_ptr failure_;
  std::jthread thread_;  // Last, so that it ends before the rest goes.
};

}  // namespace nibble::python
