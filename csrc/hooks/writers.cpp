#include "hooks/writers.h"

#include <fnmatch.h>

#include <algorithm>

namespace vprof {
namespace {

// How an operator departs from the rule that it writes what its schema declares, and then bumps the version.
enum Quirk : unsigned {
  kWritesNothing = 1,
  kUnversioned = 2,
  kCollective = 4,         // writes its first argument, possibly after it has returned
  kUpdatesStatistics = 8,  // writes its `running_` arguments unless `training` is false
  kFillsOwnNoise = 16,
  kSourceOnlyReads = 32,
  kCopies = 64,
};

struct Exception {
  const char* pattern;  // as in a shell
  unsigned quirks;
  const char* reason;
};

constexpr unsigned kBatchNorm = kUpdatesStatistics | kUnversioned;

// The first row that matches counts.
constexpr Exception kExceptions[] = {
    {"aten::record_stream", kWritesNothing,
     "its schema declares a write only to keep it from being reordered"},
    {"aten::copy_", kCopies, "a download into pinned memory may land after the call has returned"},
    {"aten::_fused_*", kUnversioned, "fused optimizers update parameters without a version bump"},
    {"aten::rrelu_with_noise*", kFillsOwnNoise, "autograd saves `noise` before the kernel fills it"},
    {"aten::native_batch_norm", kBatchNorm, "its schema does not declare the update of the statistics"},
    {"aten::cudnn_batch_norm", kBatchNorm, "its schema does not declare the update of the statistics"},
    {"aten::miopen_batch_norm", kBatchNorm, "its schema does not declare the update of the statistics"},
    {"aten::_native_batch_norm_legit", kBatchNorm, "it declares the update, but does not bump the version"},
    {"aten::_batch_norm_with_update", kBatchNorm, "it declares the update, but does not bump the version"},
    {"aten::batch_norm_update_stats", kBatchNorm, "its schema does not declare the update of the statistics"},
    {"aten::batch_norm_gather_stats*", kBatchNorm, "SyncBatchNorm's undeclared update of the statistics"},
    {"inductor::resize_storage_bytes_", kWritesNothing,
     "it only frees or allocates, which has a hook of its own"},
    {"c10d::monitored_barrier_", kWritesNothing,
     "it has the underscore of a writing collective, but no output"},
    {"c10d::broadcast_", kCollective | kUnversioned | kSourceOnlyReads, "the source rank only sends"},
    {"c10d::*_", kCollective | kUnversioned,
     "collectives declare no write; those that only read have no underscore"},
};

unsigned quirks_of(const std::string& name) {
  const auto row = std::ranges::find_if(
      kExceptions, [&](const Exception& each) { return fnmatch(each.pattern, name.c_str(), 0) == 0; });
  return row != std::end(kExceptions) ? row->quirks : 0;
}

}  // namespace

Writer* Writer::describe(const c10::OperatorHandle& handle) {
  const std::string& name = handle.operator_name().name;
  const unsigned quirks = quirks_of(name);
  const bool collective = quirks & kCollective, batch_norm = quirks & kUpdatesStatistics;
  if (!handle.hasSchema() || handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
      (quirks & kWritesNothing)) {
    return nullptr;
  }
  auto writer = std::make_unique<Writer>();
  const auto& arguments = handle.schema().arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    const std::string& argument = arguments[index].name();
    const auto* alias = arguments[index].alias_info();
    const bool declared = alias != nullptr && alias->isWrite();
    const bool own_save = batch_norm ? argument.starts_with("running_")
                                     : (quirks & kFillsOwnNoise) && declared && argument == "noise";
    if (declared || own_save || (collective && index == 0)) {
      writer->written_.push_back({index, own_save});
      writer->writes_own_saves_ |= own_save;
    }
    if (batch_norm && argument == "training" && !handle.schema().overload_name().ends_with("out")) {
      writer->training_ = index;
    }
    if (collective && argument == "async_op") {
      writer->is_async_ = index;
    }
    if (collective && argument == "process_group" && !name.starts_with("c10d::recv")) {
      writer->group = index;
    }
    if ((quirks & kSourceOnlyReads) && argument == "root_rank") {
      writer->source_ = index;
    }
  }
  writer->selector_ = selector_for(handle.schema());
  writer->op.name = name;
  writer->op.copies = quirks & kCopies;
  writer->op.collective = collective;
  writer->op.batch_norm = batch_norm;
  writer->op.foreign = !collective && !name.starts_with("aten::");
  // A library moves the version only if it has asked for that, and then not inside the kernel.
  writer->op.unversioned = (quirks & kUnversioned) || writer->op.foreign;
  writer->op.metadata_only = handle.hasTag(at::Tag::inplace_view);
  return writer->written_.empty() ? nullptr : writer.release();
}

void Writer::add_targets(Write& write, c10::ArrayRef<c10::IValue> arguments,
                         std::vector<at::Tensor>& held) const {
  // A broadcast's source copies its tensor to any others that it passes.
  const bool only_reads = (training_ && !arguments[*training_].toBool()) ||
                          (source_ && arguments[0].toListRef().size() == 1 &&
                           arguments[*source_].toInt() == compat::group_rank(arguments[1]));
  // Autograd has made a node for this call, and saved its arguments, only if one of them requires grad.
  const bool has_node =
      writes_own_saves_ && c10::GradMode::is_enabled() &&
      std::ranges::any_of(arguments, [](const c10::IValue& argument) {
        return argument.isTensor() && argument.toTensor().defined() && argument.toTensor().requires_grad();
      });
  write.is_awaited = is_async_ && !arguments[*is_async_].toBool();
  Selection selection;
  if (selector_ != nullptr) {
    selection = [&](const at::Tensor& mask) { selector_(mask, arguments); };
  }
  for (const Argument& argument : only_reads ? std::span<const Argument>() : std::span(written_)) {
    auto add = [&](const at::Tensor& tensor) {
      const c10::TensorImpl& impl = *held.emplace_back(tensor).unsafeGetTensorImpl();
      if (argument.own_save && has_node) {
        write.exempt_own_save(impl);
      }
      write.add(impl, selection ? &selection : nullptr);
    };
    compat::for_each_tensor(arguments[argument.index], add);
  }
  if (writes_own_saves_) {
    this_thread().older_saves = tracker.last_serial.load(std::memory_order_relaxed);
  }
}

}  // namespace vprof
