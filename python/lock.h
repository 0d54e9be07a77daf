// Guards for the interpreter's lock. Once the interpreter is ending, it unwinds a daemon thread that asks for the lock,
// which would abort the process from a destructor. These hold such a thread instead, as Python does from 3.14 on.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace nibble::python {

template <typename Acquire>
void acquire_or_park(const Acquire& acquire) noexcept {
  try {
    acquire();
  } catch (...) {
    while (true) pause();
  }
}

class WithoutLock {
 public:
  WithoutLock() = default;
  WithoutLock(const WithoutLock&) = delete;
  ~WithoutLock() {
    acquire_or_park([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithLock {
 public:
  WithLock() {
    acquire_or_park([this] { state_ = PyGILState_Ensure(); });
  }
  WithLock(const WithLock&) = delete;
  ~WithLock() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

}  // namespace nibble::python
