#include "evidence/evidence.h"

namespace vprof {
namespace {

std::string subject_json(const Evidence::Subject& subject) {
  Json json;
  (subject.name ? subject.name->add_to(json) : json.null("name").null("owner"));
  json.raw("shape", subject.has_shape ? shape_json(subject.layout) : "null");
  if (subject.device) {
    const std::string dtype(c10::getDtypeNames(c10::typeMetaToScalarType(subject.layout.dtype)).first);
    json.text("dtype", dtype).text("device", subject.device->str());
  } else {
    json.null("dtype").null("device");
  }
  return json.str();
}

std::string values_json(const Values& values) {
  constexpr const char* kStates[] = {"unknown", "disjoint", "equal", "unknown", "changed"};
  auto measured = [](auto value) { return value >= 0 ? std::optional(value) : std::nullopt; };
  return Json()
      .text("state", kStates[static_cast<size_t>(values.state)])
      .number("changed", measured(values.changed))
      .number("elements", measured(values.elements))
      .real("largest", measured(values.largest))
      .str();
}

}  // namespace

std::string shape_json(const TensorLayout& layout) {
  std::string sizes;
  for (const auto& dim : layout.dims) {
    sizes += (sizes.empty() ? "" : ",") + std::to_string(dim.size);
  }
  return "[" + sizes + "]";
}

std::string evidence_json(const Evidence& evidence, const Trace& trace, Step step,
                          const std::function<uint32_t(const Site&)>& stack_id) {
  auto moment_json = [&](const Moment& moment) {
    Json json;
    json.number("stack", moment.site ? stack_id(*moment.site) : 0);
    (moment.site ? moment.site->add_module(json) : json.null("module").null("module_type"));
    (moment.op ? json.text("op", moment.op->name) : json.null("op"));
    json.number("version", moment.version);
    (moment.thread ? json.number("thread", moment.thread) : json.null("thread"));
    if (moment.thread && moment.time != evidence.read.time && (moment.version || moment.op)) {
      json.text("device", moment.device_stream.device.str()).number("stream", moment.device_stream.stream);
    } else {
      json.null("device").null("stream");
    }
    return moment.time ? json.number("time", trace.elapsed(moment.time)) : json.null("time");
  };
  auto moment_text = [&](const Moment& moment) { return moment_json(moment).str(); };
  // The reader's speed depends on this order; see trace/summaries.py.
  Json json;
  json.text("kind", evidence.kind)
      .flag("raised", evidence.raised)
      .text("node", evidence.node)
      .text("role", evidence.role)
      .list("needed", evidence.needed, [](bool needed) { return needed ? "true" : "false"; })
      .raw("tensor", evidence.subject ? subject_json(*evidence.subject) : "null")
      .raw("saved", moment_text(evidence.saved))
      .raw("write", moment_text(evidence.write))
      .raw("read", moment_json(evidence.read).number("pass", step.pass).number("marks", step.marks).str())
      .list("later", evidence.later, moment_text)
      .raw("checkpoint", evidence.checkpoint ? moment_text(*evidence.checkpoint) : "null");
  for (const auto& [key, fact] : evidence.facts) {
    const Moment* moment = std::get_if<Moment>(&fact.value);
    json.raw(key, moment ? moment_text(*moment) : std::get<std::string>(fact.value));
  }
  if (evidence.repair_bytes) {
    json.number("repair_bytes", evidence.repair_bytes);
  } else if (evidence.unrepaired) {
    json.text("unrepaired", evidence.unrepaired);
  }
  return json.raw("values", values_json(evidence.values)).str();
}

}  // namespace vprof
