// Hashes a thread's Python stack without the GIL: instruction pointers, and the modules that are running.
#pragma once

#include <array>
#include <vector>

#include "compat/attributes.h"
#include "compat/python.h"
#include "trace/encoding.h"

namespace vprof {

// Remembers the last stack. A frame cannot be marked, so each outer one must be looked at again, but
// comparing it with the remembered one does not wait on a chain of pointers as walking does.
class StackHasher {
 public:
  struct Level {
    python::RawFrame* frame;
    python::RawFrame* caller;
    uintptr_t position;
    PyObject* module;  // where this frame is a module's __call__
    uint64_t hash;     // of this frame and all outside it
  };

  [[gnu::noinline]] VPROF_HOT uint64_t hash(python::RawFrame* top, const PyObject* module_call) {
    size_t unchanged = 0;
    changed_.clear();
    for (python::RawFrame* frame = top; frame != nullptr; frame = python::caller(changed_.back())) {
      const size_t index = index_of_[slot(frame)];
      if (index >= levels_.size() || levels_[index].frame != frame) {
        changed_.push_back(frame);
        continue;
      }
      // Going outwards, each frame is known to exist because the one before it still points to it.
      const Level* level = &levels_[index];
      while (is_current(*level) && level->caller != nullptr) {
        --level;
      }
      if (is_current(*level)) {
        unchanged = index + 1;
        break;
      }
      for (const Level* inner = &levels_[index] + 1; inner != level;) {
        changed_.push_back((--inner)->frame);
      }
    }
    levels_.resize(unchanged);
    uint64_t hash = unchanged ? levels_.back().hash : 1;
    for (auto next = changed_.rbegin(); next != changed_.rend(); ++next) {
      python::RawFrame* frame = *next;
      PyObject* module = python::executable(frame) == module_call ? python::first_local(frame) : nullptr;
      hash = mix(hash, python::position(frame));
      if (module != nullptr) {
        hash = mix(hash, reinterpret_cast<uintptr_t>(module));
      }
      index_of_[slot(frame)] = static_cast<uint32_t>(levels_.size());
      levels_.push_back({frame, python::caller(frame), python::position(frame), module, hash});
    }
    return hash;
  }

  // The stack last hashed, outermost first.
  const std::vector<Level>& levels() const { return levels_; }

 private:
  static bool is_current(const Level& level) {
    return python::position(level.frame) == level.position && python::caller(level.frame) == level.caller &&
           (level.module == nullptr || python::first_local(level.frame) == level.module);
  }
  static size_t slot(const python::RawFrame* frame) { return reinterpret_cast<uintptr_t>(frame) / 32 % 256; }

  std::vector<Level> levels_;
  std::vector<python::RawFrame*> changed_;
  std::array<uint32_t, 256> index_of_ = {};  // a hint: where in levels_ a frame may be
};

}  // namespace vprof
