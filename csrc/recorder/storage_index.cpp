#include "recorder/storage_index.h"

#include <algorithm>
#include <map>
#include <set>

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

// The saves of a crowd that have one period, and arcs longer than half of `longest`.
struct Shelf {
  int64_t period;
  int64_t longest;

  auto operator<=>(const Shelf&) const = default;
};
using Places = std::set<std::pair<int64_t, Save*>>;  // by the start of the arc

auto& crowds = *new std::unordered_map<const c10::StorageImpl*, std::map<Shelf, Places>>;

std::pair<Shelf, Places::value_type> address_of(Save& save) {
  const int64_t period = period_of(save.layout);
  const Arc arc = arc_of(save.layout, period);
  return {{period, static_cast<int64_t>(std::bit_ceil<uint64_t>(arc.length))}, {arc.start, &save}};
}

void collect(const Places& places, int64_t from, int64_t to, std::vector<Save*>& found) {
  for (auto at = places.lower_bound({from, nullptr}); at != places.end() && at->first < to; ++at) {
    found.push_back(at->second);
  }
}

// Newest first. All of a crowd where there is no layout.
std::vector<Save*> crowd_near(const c10::StorageImpl* storage, const TensorLayout* layout) {
  std::vector<Save*> found;
  for (const auto& [shelf, places] : crowds.at(storage)) {
    const Arc arc = layout ? arc_of(*layout, shelf.period) : Arc{0, shelf.period};
    const int64_t from = arc.start - std::min(shelf.longest, shelf.period) + 1;
    const int64_t to = std::min(arc.start + arc.length, from + shelf.period);
    for (const int64_t turn : {-shelf.period, int64_t{0}, shelf.period}) {
      collect(places, from + turn, to + turn, found);
    }
  }
  std::ranges::sort(found, std::greater(), &Save::serial);
  return found;
}

}  // namespace

bool StorageIndex::find_crowd(const c10::StorageImpl* storage) {
  return crowds.contains(storage);
}

void StorageIndex::join_crowd(Save& save) {
  const auto [shelf, place] = address_of(save);
  crowds[save.storage()][shelf].insert(place);
  lists_.erase(save);
  save.crowded = true;
  ++crowded_;
  count_links(1);
}

void StorageIndex::leave_crowd(Save& save) {
  const auto [shelf, place] = address_of(save);
  const auto crowd = crowds.find(save.storage());
  const auto places = crowd->second.find(shelf);
  places->second.erase(place);
  if (places->second.empty()) {
    crowd->second.erase(places);
  }
  if (crowd->second.empty()) {
    crowds.erase(crowd);
  }
  save.crowded = false;
  --crowded_;
  count_links(-1);
}

void StorageIndex::for_each(const c10::StorageImpl* storage, const Visit& visit) {
  lists_.for_each(storage, visit);
  if (has_crowd(storage)) {
    std::ranges::for_each(crowd_near(storage, nullptr), [&](Save* save) { visit(*save); });
  }
}

void StorageIndex::for_each_near(const c10::StorageImpl* storage, const TensorLayout& layout,
                                 const Visit& visit) {
  size_t listed = 0;
  lists_.for_each(storage, [&](Save&) { ++listed; });
  if (listed <= kLongestList && !has_crowd(storage)) {
    return lists_.for_each(storage, visit);
  }
  lists_.for_each(storage, [&](Save& save) { join_crowd(save); });
  std::ranges::for_each(crowd_near(storage, &layout), [&](Save* save) { visit(*save); });
}

void StorageIndex::clear() {
  lists_.clear();
  while (!crowds.empty()) {
    for_each(crowds.begin()->first, [&](Save& save) { erase(save); });
  }
}

}  // namespace vprof
