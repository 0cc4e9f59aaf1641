// Tells the program of its findings while it runs.
//
// An occurrence of an evidence record is to be reported, unless Python has muted that record. When a
// top-level pass ends with such evidence, Python judges those records, and mutes each that it need not hear
// of again. So a healthy step calls no Python, and neither does a fault that recurs, nor evidence that is no
// fault.
//
// It belongs to the pass that met it, since a strict recording must raise on that thread and no other. What
// arises outside any followed pass waits for the next pass of its own thread, or for the recording's end.
// What a device answers after the pass has ended goes to the next pass to end.
#pragma once

#include "core/pass.h"

namespace vprof {

// A strict recording must know of a finding before backward returns, so its passes wait for the device.
inline std::atomic<bool> strict{false};

// Needs the lock. `pass` may be null.
void add_unreported(const std::shared_ptr<Trace>& trace, uint32_t record, const Pass* pass);

// After `pass` has ended, or with null when a recording stops. Runs the program's handlers and callbacks on
// this thread, and throws the Python exception that it is to get, if any.
void report_evidence(const Pass* pass, bool may_raise);

// In a forked child.
void abandon_unreported();

}  // namespace vprof
