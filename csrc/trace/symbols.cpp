#include "trace/symbols.h"

namespace vprof {

Json& Site::add_module(Json& json) const {
  if (!module) {
    return json.null("module").null("module_type");
  }
  return json.text("module", module->name).text("module_type", module->type);
}

Json& TensorName::add_to(Json& json) const {
  (name.empty() ? json.null("name") : json.text("name", name));
  return json.text("owner", parameter ? "parameter" : "buffer");
}

uint32_t RecordTable::add(RecordType type, std::string_view payload) {
  if (payload.size() > kLongestRecord || !fits(sizeof(RecordHeader) + payload.size())) {
    return 0;
  }
  const uint32_t id = ++last_id_[static_cast<size_t>(type)];
  const std::string record = framed(type, id, payload);
  pending_ += record;
  if (keeps_all_) {
    all_ += record;
  }
  size_ += sizeof(RecordHeader) + payload.size();
  return id;
}

uint32_t RecordTable::intern(RecordType type, uint64_t key, std::string_view payload) {
  if (auto known = ids_.find(key); known != ids_.end()) {
    return known->second;
  }
  const uint32_t id = add(type, payload);
  if (id != 0) {
    ids_.emplace(key, id);
  }
  return id;
}

uint32_t RecordTable::intern(RecordType type, std::string_view payload) {
  return intern(type, mix(static_cast<uint64_t>(type), payload), payload);
}

uint32_t RecordTable::intern_stack(const Site& site) {
  if (auto known = ids_.find(site.stack_key); known != ids_.end()) {
    return known->second;
  }
  std::string ids;
  for (const auto& frame : site.frames) {
    const uint32_t id = intern(RecordType::Frame, frame->key, frame->json);
    if (id == 0) {
      return 0;
    }
    ids += bytes_of(id);
  }
  return intern(RecordType::Stack, site.stack_key, ids);
}

}  // namespace vprof
