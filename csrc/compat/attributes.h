// Torch fills the processor's caches between any two of our hooks, so a hook costs by the cache lines that it
// touches. Each is compiled as one straight function with all that is rare moved out of it, and what it will
// need is prefetched while torch is still at work. A prefetch of freed memory is harmless.
#pragma once

#define VPROF_HOT [[gnu::hot, gnu::flatten]]
#define VPROF_INLINE [[gnu::always_inline]]
// Not gnu::cold, from which GCC concludes that much of the calling hook is cold too.
#define VPROF_RARE [[gnu::noinline]]
