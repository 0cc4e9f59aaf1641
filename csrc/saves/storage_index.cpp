#include "saves/storage_index.h"

namespace vprof {
namespace {

constexpr size_t kLongestList = 16;
constexpr int64_t kNoPeriod = int64_t{1} << 60;

// The bytes of a layout, counted modulo a period. Columns of a matrix all span nearly the same bytes, and it
// is modulo the length of a row that they lie apart.
struct Arc {
  int64_t start;
  int64_t length;
};

Arc arc_of(const TensorLayout& layout, int64_t period) {
  const auto item = static_cast<int64_t>(layout.dtype.itemsize());
  int64_t length = item;
  for (const auto& dim : layout.dims) {
    length += dim.size > 1 ? (dim.size - 1) * (dim.stride * item % period) : 0;
  }
  return {layout.offset * item % period, length};
}

// The longest stride, if it leaves gaps.
int64_t period_of(const TensorLayout& layout) {
  int64_t period = 0;
  for (const auto& dim : layout.dims) {
    period = std::max(period, dim.size > 1 ? dim.stride * static_cast<int64_t>(layout.dtype.itemsize()) : 0);
  }
  return period > 0 && arc_of(layout, period).length < period ? period : kNoPeriod;
}

using Group = StorageIndex::Group;
using SortedSaves = StorageIndex::SortedSaves;

std::pair<Group, SortedSaves::value_type> address_of(Save& save) {
  const int64_t period = period_of(save.layout());
  const Arc arc = arc_of(save.layout(), period);
  return {{period, static_cast<int64_t>(std::bit_ceil<uint64_t>(arc.length))}, {arc.start, &save}};
}

void collect(const SortedSaves& saves, int64_t from, int64_t to, std::vector<Save*>& found) {
  for (auto at = saves.lower_bound({from, nullptr}); at != saves.end() && at->first < to; ++at) {
    found.push_back(at->second);
  }
}

}  // namespace

// Newest first. All of them where there is no layout.
std::vector<Save*> StorageIndex::sorted_near(const c10::StorageImpl* storage,
                                             const TensorLayout* layout) const {
  std::vector<Save*> found;
  for (const auto& [group, saves] : sorted_.at(storage)) {
    const Arc arc = layout ? arc_of(*layout, group.period) : Arc{0, group.period};
    const int64_t from = arc.start - std::min(group.longest, group.period) + 1;
    const int64_t to = std::min(arc.start + arc.length, from + group.period);
    for (const int64_t turn : {-group.period, int64_t{0}, group.period}) {
      collect(saves, from + turn, to + turn, found);
    }
  }
  std::ranges::sort(found, std::greater(), &Save::serial);
  return found;
}

void StorageIndex::sort_in(Save& save) {
  const auto [group, entry] = address_of(save);
  sorted_[save.storage()][group].insert(entry);
  lists_.erase(save);
  save.sorted = true;
  count_indexed(1);
}

void StorageIndex::erase_sorted(Save& save) {
  const auto [group, entry] = address_of(save);
  const auto groups = sorted_.find(save.storage());
  const auto saves = groups->second.find(group);
  saves->second.erase(entry);
  if (saves->second.empty()) {
    groups->second.erase(saves);
  }
  if (groups->second.empty()) {
    sorted_.erase(groups);
  }
  save.sorted = false;
  count_indexed(-1);
}

void StorageIndex::for_each(const c10::StorageImpl* storage, const Visit& visit) {
  lists_.for_each(storage, visit);
  if (is_sorted(storage)) {
    std::ranges::for_each(sorted_near(storage, nullptr), [&](Save* save) { visit(*save); });
  }
}

void StorageIndex::for_each_near(const c10::StorageImpl* storage, const TensorLayout& layout,
                                 const Visit& visit) {
  size_t listed = 0;
  lists_.for_each(storage, [&](Save&) { ++listed; });
  if (!fast_paths() || (listed <= kLongestList && !is_sorted(storage))) {
    return lists_.for_each(storage, visit);
  }
  lists_.for_each(storage, [&](Save& save) { sort_in(save); });
  std::ranges::for_each(sorted_near(storage, &layout), [&](Save* save) { visit(*save); });
}

void StorageIndex::clear() {
  lists_.clear();
  while (!sorted_.empty()) {
    for_each(sorted_.begin()->first, [&](Save& save) { erase(save); });
  }
}

}  // namespace vprof
