// Evidence: the save, the write and the read of something that went wrong. Python decides what it means.
#pragma once

#include <map>

#include "values/saved_values.h"

namespace vprof {

struct Evidence {
  // Takes the backward call and its steps from the thread.
  Evidence(const char* kind, const ThreadState& thread);

  // May take the GIL. `saved` may be null.
  void set_node(Node& node, const SavedVariable* saved);
  // Either may be missing: a save made while not recording has no record, and a freed one no tensor.
  void set_tensor(const Save* save, const at::Tensor& tensor);
  // Names the write that is blamed, and those of `writes` that followed it.
  void set_write(const Moment& blamed, const std::vector<Moment>& writes);
  void set_repair(const Repair& repair);
  // The line that this thread is running, at the time of the read. May take the GIL.
  Moment present_line() const {
    return {.site = current_site(this_thread()), .thread = read.thread, .time = read.time};
  }

  // What only some kinds have are facts, under the keys of docs/format.md. A record describes its first
  // occurrence, so two occurrences that differ in a fact get a record each.
  void add_flag(const char* key, bool holds = true);  // left out where false
  void add_text(const char* key, std::string_view text) { facts[key] = {Json::quoted(text), mix(0, text)}; }
  void add_moment(const char* key, const Moment& moment) {
    facts[key] = {moment, moment.site ? moment.site->key : 0};
  }
  // For numbers and shapes, which may differ at every step. Only `identity` tells occurrences apart.
  void add_json(const char* key, std::string json, uint64_t identity = 0) {
    facts[key] = {std::move(json), identity};
  }

  const char* kind;
  bool raised = false;
  Moment saved, write, read;
  bool is_keyed_by_read = false;  // each backward call gets a record of its own
  std::vector<Moment> later;
  std::optional<Moment> checkpoint;
  std::optional<std::string> node, role;
  std::vector<bool> needed;

  struct Fact {
    std::variant<std::string, Moment> value;
    uint64_t identity;
  };
  std::map<std::string_view, Fact> facts;

  Values values;

  // With repair=True, one of these is set: the bytes of the backup that backward read, or why it read none.
  std::optional<int64_t> repair_bytes;
  const char* unrepaired = repairing() ? unrepaired::kUnsupported : nullptr;

  std::shared_ptr<HeldEvidence> held;
  Doubt doubt;

  struct Subject {
    NamedTensorPtr name;
    WeakStorage storage;
    std::optional<compat::WeakCounter> counter;
    TensorLayout layout;
    bool has_shape = false;
    std::optional<c10::Device> device;
  };
  std::optional<Subject> subject;

  TraceSteps steps;
  std::shared_ptr<Pass> pass;
};

// Evidence of a repair whose outcome is not known yet; see events/on_repair.h. Under the lock.
struct HeldEvidence {
  struct Outcome {
    bool is_used;
    const char* unrepaired;
    bool raised;
    Doubt doubt;
  };
  std::optional<Outcome> outcome;
  std::list<Evidence> waiting;
};
void release_evidence(HeldEvidence& held, HeldEvidence::Outcome outcome);

// The moment of the node's first save, which has no site where it has none. Takes the GIL.
inline Moment first_line_of(Node& node) {
  const python_calls::Gil gil;
  return (gil ? first_save_of(node) : std::nullopt).value_or(Moment{});
}

// Looks up the name of the evidence's tensor. With `search`, and for evidence that is new, it first searches
// the process for models again. May take the GIL.
void name_subject(Evidence& evidence, bool search);

// Writes the evidence to its traces at once, or counts it if they have it already. Returns the key under
// which they have it. May take the GIL.
uint64_t record_evidence(Evidence& evidence);
void withdraw_evidence(const TraceSteps& traces, uint64_t key);

// As docs/format.md has them.
std::string shape_json(const TensorLayout& layout);
std::string evidence_json(const Evidence& evidence, const Trace& trace, Step step,
                          const std::function<uint32_t(const Site&)>& stack_id);

}  // namespace vprof
