// Which arguments an operator writes. Schemas say so for most, and hide it for collectives and batch norm.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "events/on_write.h"
#include "hooks/selections.h"

namespace vprof {

class Writer {
 public:
  // Null for an operator that writes nothing, or whose writes are made by other operators.
  static Writer* describe(const c10::OperatorHandle& handle);

  // Adds the tensors that this call writes, and holds them in `held`: a boxed call may drop its arguments.
  void add_targets(Write& write, c10::ArrayRef<c10::IValue> arguments, std::vector<at::Tensor>& held) const;

  Op op;
  // The argument with the process group, for a collective in which all of that takes part.
  std::optional<size_t> group;

 private:
  struct Argument {
    size_t index;
    bool own_save;  // see Write::exempt_own_save
  };

  std::vector<Argument> written_;
  Selector selector_ = nullptr;
  bool writes_own_saves_ = false;
  std::optional<size_t> training_;  // nothing is written where this argument is false
  std::optional<size_t> source_;    // or where it is this process's rank
  std::optional<size_t> is_async_;  // a collective's flag, which older releases lack
};

}  // namespace vprof
