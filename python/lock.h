// Guards for the interpreter's lock. Once the interpreter is ending, it unwinds a daemon thread that asks for the lock,
// which would abort the process from a destructor. These hold such a thread instead, as Python does from 3.14 on.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <utility>

namespace nibble::python {

// What this thread gave up with the lock. PyGILState_Ensure would need none, but crashes once the interpreter is gone.
inline thread_local PyThreadState* released_state = nullptr;

inline void acquire_or_park() noexcept {
  try {
    PyEval_RestoreThread(std::exchange(released_state, nullptr));
  } catch (...) {
    while (true) pause();
  }
}

struct WithoutLock {
  WithoutLock() { released_state = PyEval_SaveThread(); }
  WithoutLock(const WithoutLock&) = delete;
  ~WithoutLock() { acquire_or_park(); }
};

// Only inside a WithoutLock of the same thread.
struct WithLock {
  WithLock() { acquire_or_park(); }
  WithLock(const WithLock&) = delete;
  ~WithLock() { released_state = PyEval_SaveThread(); }
};

}  // namespace nibble::python
