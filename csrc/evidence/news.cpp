#include "evidence/news.h"

#include "core/python_calls.h"

namespace vprof {
namespace {

// Who met it: a pass, or else a thread. Then the trace, and its record.
using News = std::set<std::tuple<std::shared_ptr<PassOutcome>, uint32_t, std::shared_ptr<Trace>, uint32_t>>;

News* untold = new News;  // under g.lock
std::atomic<bool> any_untold{false};

News take_news(const PassOutcome* own) {
  News taken;
  std::lock_guard lock(g.lock);
  for (auto next = untold->begin(); next != untold->end();) {
    const auto item = next++;
    const auto& [owner, thread, trace, record] = *item;
    if (owner ? owner.get() == own || owner->told : own == nullptr || thread == this_thread().number) {
      taken.insert(untold->extract(item));
    }
  }
  any_untold = !untold->empty();
  return taken;
}

VPROF_RARE void tell(const News& news, bool may_raise) {
  python_calls::Gil gil;
  if (!gil) {
    return;
  }
  py::object announce = py::none();
  shielded([&] {
    py::list records;
    for (const auto& [owner, thread, trace, record] : news) {
      records.append(py::make_tuple(trace, record));
    }
    announce = python_calls::call("judge_news", py::make_tuple(records, may_raise));
  });
  if (!announce.is_none()) {
    gil.call_program(announce);
  }
}

}  // namespace

void add_news(const std::shared_ptr<Trace>& trace, uint32_t record, const Pass* pass) {
  g.lock.check_held();
  untold->emplace(pass ? pass->outcome : nullptr, pass ? 0 : this_thread().number, trace, record);
  any_untold = true;
}

void tell_news(const Pass* pass, bool may_raise) {
  if (pass && pass->outer) {
    return;
  }
  const bool is_due = any_untold.load(std::memory_order_relaxed) && (!pass || pass->is_step);
  const News news = is_due ? take_news(pass ? pass->outcome.get() : nullptr) : News();
  if (pass) {
    pass->outcome->told.store(true, std::memory_order_relaxed);
  }
  if (!news.empty()) [[unlikely]] {
    tell(news, may_raise);
  }
}

void abandon_news() {
  untold = new News;
}

}  // namespace vprof
