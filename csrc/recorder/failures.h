// Explains a backward pass that is failing.
#pragma once

#include "recorder/passes.h"
#include "recorder/saves.h"

namespace vprof {

// The running node has raised.
VPROF_RARE void on_node_error(ThreadState& thread, GraphTask& task, const std::exception& error);

// Backward is reading a save that an earlier pass has freed. `save` may be null.
VPROF_RARE void keep_freed_save(ThreadState& thread, const SavedVariable& saved, const Save* save);

// Python Functions, compiled graphs and saved lists free their saves by destroying them, and later raise
// without reading any. This remembers the last of each such node's saves, in a table of fixed size.
[[gnu::noinline]] void note_destroyed(const Save& save);

// The node of an in-place operation on a view cannot run twice either, even if it saved nothing. The write
// then stands for its forward line.
VPROF_RARE void note_view_write(const Moment& write);
VPROF_RARE void note_view_write_freed(const ThreadState& thread);

// The earliest save of a node that was made while recording. Needs the GIL.
std::optional<Moment> first_save_of(Node& node);

}  // namespace vprof
