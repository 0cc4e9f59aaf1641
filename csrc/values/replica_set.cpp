#include "values/replica_set.h"

namespace vprof {
namespace {

constexpr uint64_t kFirstRounds = 3;

// Whether a count has passed a mark of the schedule. The marks double, up to the audits' longest gap, and
// there are at most 16 for each further doubling, which bounds the trace.
bool passes_mark(uint64_t before, uint64_t now, uint64_t longest_gap) {
  const uint64_t octave = std::bit_floor(now);
  const uint64_t gap = std::clamp(longest_gap * (now - before), octave / 16, octave);
  return now / gap != before / gap;
}

// As pairs of a count and the number of parameters in a row that have it.
std::string runs_of(const std::vector<uint32_t>& counts) {
  std::string text;
  for (auto run = counts.begin(); run != counts.end();) {
    const auto end = std::find_if(run, counts.end(), [&](uint32_t count) { return count != *run; });
    text += (text.empty() ? "" : ",") + std::to_string(*run) + "," + std::to_string(end - run);
    run = end;
  }
  return "[" + text + "]";
}

// Returns the JSON of each sample, and appends to `arrays` those of its hashes that are not there yet.
std::vector<std::string> describe_samples(const ReplicaCheck& check, std::vector<std::string>& arrays) {
  std::vector<std::string> described;
  std::vector<uint32_t> last;
  for (const ReplicaSample& sample : check.samples) {
    std::vector<uint32_t> hashes = sample.hashes->wait();
    if (!last.empty() && hashes.size() != last.size()) {
      break;  // the model has gained a parameter
    }
    for (size_t index = 0; index < last.size(); ++index) {
      hashes[index] = sample.unchanged[index] ? last[index] : hashes[index];
    }
    auto number_of = [&](size_t half) {
      const size_t count = hashes.size() / 2;
      const std::string array(reinterpret_cast<const char*>(hashes.data() + half * count), 4 * count);
      const size_t number = std::ranges::find(arrays, array) - arrays.begin();
      if (number == arrays.size()) {
        arrays.push_back(array);
      }
      return number;
    };
    Json json;
    json.number("parameters", number_of(0)).number("gradients", number_of(1));
    described.push_back(json.flag("optimizer", sample.writer > 0).number("after", sample.collectives).str());
    last = std::move(hashes);
  }
  return described;
}

}  // namespace

ReplicaPlace::ReplicaPlace(const at::Tensor* tensor) {
  const auto* plain = tensor && tensor->defined() ? plain_storage(*tensor->unsafeGetTensorImpl()) : nullptr;
  if (plain != nullptr && (plain->device().is_cpu() ? options().audit_cpu : options().audit_devices)) {
    storage = WeakStorage(*tensor->unsafeGetTensorImpl());
    layout.assign(*tensor->unsafeGetTensorImpl());
  }
}

const char* ReplicaSet::end_pass(const std::vector<SitePtr>& paths, uint64_t longest_gap) {
  const bool synchronised = collectives != at_begin, is_round = synchronised || written || round == 0;
  if (std::exchange(reached, false) || is_round) {
    const auto path = std::ranges::find_if(paths, [&](const SitePtr& site) {
      return std::ranges::count(modules,
                                site->module->name.empty() ? site->module->type : site->module->name);
    });
    forward = synchronised ? SitePtr() : path != paths.end() ? *path : forward;
    reduced = synchronised || (is_late && passes == 0);
  }
  at_end = collectives;
  ++passes;
  for (size_t index = 0; check && index < parameters.size(); ++index) {
    parameters[index].changed[1] = true;
  }
  if (!is_round) {
    return nullptr;
  }
  const uint64_t moved = collectives - std::exchange(at_round, collectives);
  bool is_due = std::exchange(wanted, false) || round < kFirstRounds;
  if (synchronised) {
    is_due |= passes_mark(std::exchange(at_synchronised, collectives), collectives, longest_gap);
  } else if (was_local) {
    ++local_rounds;
    is_due |= passes_mark(local_rounds - 1, local_rounds, longest_gap);
    // The ranks may have averaged their weights, perhaps with no write on this one.
    is_due |= moved > in_round && std::has_single_bit(++exchanges);
  }
  // A local pass may be one that only this rank makes, so the next synchronised one has the last word.
  is_due |= synchronised && awaits_synchronised;
  awaits_synchronised = !synchronised && (is_due || awaits_synchronised);
  digest = moved != 0 ? 0 : updates + rare_writes;
  updates = moved != 0 ? 0 : updates;
  rare_writes = 0;
  in_round = moved;
  was_local = !synchronised;
  written = false;
  ++round;
  return !is_due ? nullptr : synchronised ? kSynchronised : kLocal;
}

void write_replica_check(const std::string& description, const ReplicaCheck& check) {
  std::vector<std::string> arrays;
  const std::vector<std::string> samples = describe_samples(check, arrays);
  std::string hashes;
  for (const std::string& array : arrays) {
    hashes += array;
  }
  const Locked lock;
  for (const auto& [trace, step] : check.steps) {
    const bool fits = trace->add_replica_records([&, &step = step](RecordTable& table) {
      auto stack_id = [&](const SitePtr& site) { return site ? table.intern_stack(*site) : 0; };
      const uint32_t set = table.intern(RecordType::ReplicaSet, description);
      bool whole = set != 0;
      if (!whole || samples.empty()) {
        return whole;
      }
      Json head, writes;
      head.number("set", set).text("phase", check.phase).number("collectives", check.collectives);
      head.number("digest", check.digest >> 2).number("round", check.round);
      head.number("pass", step.pass).number("marks", step.marks).number("size", arrays[0].size() / 4);
      head.list("samples", samples, std::identity());
      writes.list("writes", check.lines, [&](const ReplicaLine& line) {
        Json json;
        json.number("stack", stack_id(line.site)).number("forward", stack_id(line.forward));
        json.flag("gradient", line.gradient).flag("unreduced", line.unreduced);
        if (line.op) {
          json.text("op", line.op->name);
        } else {
          json.null("op");
        }
        const uint32_t id = table.intern(RecordType::ReplicaLine, json.str());
        whole = whole && id != 0;
        Json counts;
        counts.number("line", id).number("round", line.last_round);
        return counts.raw("counts", runs_of(line.counts)).str();
      });
      return whole && table.add(RecordType::ReplicaCheck, head.str() + "\n" + writes.str() + "\n" + hashes);
    });
    if (!fits) {
      note_blind_spot(lock, BlindSpot::ReplicaRoom, nullptr);
    }
  }
}

}  // namespace vprof
