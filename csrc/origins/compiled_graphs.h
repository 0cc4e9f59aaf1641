// The program's lines inside a compiled graph.
//
// A graph runs as a whole, so the stack of each of its saves and writes ends in torch's runtime, under the
// call of the compiled function. The lines that the graph was made from are kept with its nodes, and
// recording/graphs/ finds them there. They are appended to a copy of the site, so that all else treats them
// as it does any frame. That is done only for evidence and for a write that hits a save, and once for each
// save or input. Where the line cannot be known, the site stays as it is.
#pragma once

#include "origins/objects.h"

namespace vprof {

inline bool in_compiled_graph(const Site* site) {
  return site != nullptr && (site->flags & kInCompiledGraph);
}

// The writes that a graph makes through `.data` to tensors that its own operations may have saved.
struct HiddenWrites {
  struct Each {
    int64_t input;  // the position of the input that was saved whole, or -1 where the save cannot be checked
    SitePtr saved, written;  // null where unknown
  };
  uintptr_t graph = 0;  // equal for the sites of one graph
  std::vector<Each> all;
};

struct GraphCall {
  c10::weak_intrusive_ptr<Site> site;                // keeps its address from being reused
  py::object call;                                   // recording/graphs/calls.py's GraphCall
  std::unordered_map<uint64_t, SitePtr> lines = {};  // by save or by written inputs; null where unknown
  HiddenWrites hidden = {};
  size_t last_written = 0;  // a position among the inputs
};

// These may take the GIL.
class CompiledGraphs {
 public:
  // Notes which graph a new site runs, while its frames are there to tell. Needs the GIL.
  void note_call(const SitePtr& site, const python::RawFrame* top);

  // Takes the GIL only once some graph has had such a write.
  HiddenWrites hidden_writes_of(const Site* site);
  VPROF_RARE bool is_running_input(const Site* site, int64_t position, const c10::TensorImpl& tensor);

  VPROF_RARE void add_line_of_save(Moment& moment, Node& node, const SavedVariable& saved);
  // For the write that this thread is making. A graph may write to one input at several lines, and
  // `by_version` asks for the one that moved the version rather than one that changed the values.
  VPROF_RARE void add_line_of_write(Moment& write, const c10::TensorImpl& tensor, bool by_version);

 private:
  // Null where the site runs no graph that is known, and without the GIL.
  GraphCall* call_at(const python_calls::Gil& gil, const Site* site) {
    const auto known = gil ? calls_.find(site) : calls_.end();
    return known != calls_.end() ? &known->second : nullptr;
  }

  // Under the GIL. An entry stays where it is for as long as its site lives.
  Swept<std::unordered_map<const Site*, GraphCall>> calls_;
  std::atomic<bool> any_hidden_writes_{false};
};

// Whether an error that is raised now is one on fake tensors, which Dynamo may catch. The program then runs
// uncompiled, and shows by itself whether it has a fault. May take the GIL.
VPROF_RARE bool dynamo_may_recover(ThreadState& thread);

}  // namespace vprof
