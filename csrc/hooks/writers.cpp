#include "hooks/writers.h"

#include <algorithm>

namespace vprof {
namespace {

constexpr std::string_view kUpdateRunningStatistics[] = {
    "aten::native_batch_norm",       "aten::_native_batch_norm_legit",
    "aten::_batch_norm_with_update", "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",       "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats", "aten::batch_norm_gather_stats_with_counts",
};

// A collective's output is its first argument. Those that only read have no underscore, but for this one.
bool is_writing_collective(std::string_view name) {
  return name.starts_with("c10d::") && name.ends_with('_') && name != "c10d::monitored_barrier_";
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      for_each_tensor(item, visit);
    }
  }
}

}  // namespace

Writer* Writer::describe(const c10::OperatorHandle& handle) {
  const std::string& name = handle.operator_name().name;
  const bool collective = is_writing_collective(name);
  if (!(collective || name.starts_with("aten::")) || !handle.hasSchema() ||
      handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
      handle.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) || name == "aten::record_stream") {
    return nullptr;
  }
  const bool batch_norm = std::ranges::count(kUpdateRunningStatistics, name) != 0;
  const bool rrelu = name.starts_with("aten::rrelu_with_noise");
  auto writer = std::make_unique<Writer>();
  const auto& arguments = handle.schema().arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    const std::string& argument = arguments[index].name();
    const auto* alias = arguments[index].alias_info();
    const bool declared = alias != nullptr && alias->isWrite();
    const bool own_save =
        batch_norm ? argument.starts_with("running_") : rrelu && declared && argument == "noise";
    if (declared || own_save || (collective && index == 0)) {
      writer->written_.push_back({index, own_save});
      writer->writes_own_saves_ |= own_save;
    }
    if (batch_norm && argument == "training" && !handle.schema().overload_name().ends_with("out")) {
      writer->training_ = index;
    }
    if (name == "c10d::broadcast_" && argument == "root_rank") {
      writer->source_ = index;
    }
  }
  writer->op.name = name;
  writer->op.collective = collective;
  writer->op.batch_norm = batch_norm;
  writer->op.unversioned = collective || batch_norm || name.starts_with("aten::_fused_");
  writer->op.metadata_only = handle.hasTag(at::Tag::inplace_view);
  return writer->written_.empty() ? nullptr : writer.release();
}

void Writer::add_targets(Write& write, c10::ArrayRef<c10::IValue> arguments,
                         std::vector<at::Tensor>& held) const {
  // A broadcast's source copies its tensor to any others that it passes.
  const bool only_reads = (training_ && !arguments[*training_].toBool()) ||
                          (source_ && arguments[0].toListRef().size() == 1 &&
                           arguments[*source_].toInt() == compat::group_rank(arguments[1]));
  for (const Argument& argument : only_reads ? std::span<const Argument>() : std::span(written_)) {
    auto add = [&](const at::Tensor& tensor) {
      const c10::TensorImpl& impl = *held.emplace_back(tensor).unsafeGetTensorImpl();
      if (argument.own_save) {
        write.exempt_own_save(impl);
      }
      write.add(impl);
    };
    for_each_tensor(arguments[argument.index], add);
  }
  if (writes_own_saves_) {
    this_thread().older_saves = g.last_serial.load(std::memory_order_relaxed);
  }
}

}  // namespace vprof
