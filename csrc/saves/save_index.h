// A hash multimap threaded through its entries: adding and removing cost the same however many there are.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "core/tracker.h"

namespace vprof {

// A Save derives from one of these for each index that it can be in.
template <typename Key>
struct Link {
  const Key* key = nullptr;
  Link* next = nullptr;
  Link** previous = nullptr;  // null while not in an index
};

inline void count_indexed(ptrdiff_t change) {
  tracker.indexed.store(tracker.indexed.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

// Under the lock.
template <typename Key, typename Entry = Save>
class SaveIndex {
 public:
  void insert(Link<Key>& link, const Key* key) {
    if (size_ >= grow_at_) [[unlikely]] {
      grow();
    }
    link.key = key;
    push(link, bucket(key));
    ++size_;
    count_indexed(1);
  }

  void erase(Link<Key>& link) {
    if (link.previous != nullptr) [[likely]] {
      take_out(link);
      --size_;
      count_indexed(-1);
    }
  }

  // Needs no lock: a stale address is as harmless as any other.
  void prefetch(const Key* key) const {
    const auto table = reinterpret_cast<uintptr_t>(buckets_.load(std::memory_order_relaxed));
    __builtin_prefetch(reinterpret_cast<const void*>(table + sizeof(Link<Key>*) * index(key)), 1);
  }

  bool contains(const Key* key) {
    Link<Key>* link = bucket(key);
    while (link != nullptr && link->key != key) {
      link = link->next;
    }
    return link != nullptr || (aside_ != nullptr && has_aside(key));
  }

  // For a save that may stay for good, as those of a leaked graph do. Thousands of them in one bucket would
  // slow down every other key there, so they move to a list of their own.
  VPROF_RARE void set_aside(Link<Key>& link) {
    if (link.previous == nullptr) {
      return;
    }
    aside_ = aside_ ? aside_ : new Aside;
    aside_->sweep([](const Link<Key>* head) { return head == nullptr; });
    take_out(link);
    push(link, (*aside_)[link.key]);
  }

  // `visit` may erase the save that it is given, or set it aside.
  template <typename Visit>
  void for_each(const Key* key, Visit&& visit) {
    for (Link<Key>* head : {aside_ && has_aside(key) ? aside_->at(key) : nullptr, bucket(key)}) {
      for (Link<Key>*link = head, *next; link != nullptr; link = next) {
        next = link->next;
        if (link->key == key) {
          visit(static_cast<Entry&>(*link));
        }
      }
    }
  }

  void clear() {
    auto erase_all = [&](Link<Key>*& head) {
      while (head != nullptr) {
        erase(*head);
      }
    };
    std::ranges::for_each(table(), erase_all);
    if (aside_ != nullptr) {
      std::ranges::for_each(*aside_, erase_all, &Aside::value_type::second);
    }
  }

 private:
  using Aside = Swept<std::unordered_map<const Key*, Link<Key>*>>;

  static constexpr int kFirstBits = 10;
  static constexpr size_t kBucketsPerEntry = 4;
  // So many saves are mostly those of leaked graphs, where memory counts for more than a short search.
  static constexpr size_t kCrowd = 1 << 14;

  // Only the 64 KiB region is hashed. A step's tensors lie close together, so their buckets do too, and stay
  // in the caches however large other saves make the table. The few keys within 256 bytes share a bucket.
  size_t index(const Key* key) const {
    const auto address = reinterpret_cast<uintptr_t>(key);
    const int shift = shift_.load(std::memory_order_relaxed);
    return ((address >> 16) * 0x9E3779B97F4A7C15ull + (address >> 8 << shift)) >> shift;
  }
  std::span<Link<Key>*> table() { return {buckets_.load(), size_t{1} << (64 - shift_)}; }
  Link<Key>*& bucket(const Key* key) { return buckets_.load(std::memory_order_relaxed)[index(key)]; }

  VPROF_RARE bool has_aside(const Key* key) const {
    const auto found = aside_->find(key);
    return found != aside_->end() && found->second != nullptr;
  }

  static void take_out(Link<Key>& link) {
    *link.previous = link.next;
    if (link.next != nullptr) {
      link.next->previous = link.previous;
    }
    link.previous = nullptr;
  }

  static void push(Link<Key>& link, Link<Key>*& head) {
    link.next = head;
    link.previous = &head;
    if (head != nullptr) {
      head->previous = &link.next;
    }
    head = &link;
  }

  VPROF_RARE void grow() {
    const auto old = table();
    buckets_ = new Link<Key>*[2 * old.size()]();
    --shift_;
    grow_at_ = size_ < kCrowd ? 2 * grow_at_ : std::min(4 * grow_at_, table().size());
    for (Link<Key>* link : old) {
      while (link != nullptr) {
        Link<Key>& moving = *std::exchange(link, link->next);
        push(moving, bucket(moving.key));
      }
    }
    delete[] old.data();
  }

  std::atomic<Link<Key>**> buckets_ = new Link<Key>*[1 << kFirstBits]();
  std::atomic<int> shift_ = 64 - kFirstBits;
  size_t size_ = 0;
  size_t grow_at_ = (1 << kFirstBits) / kBucketsPerEntry;
  Aside* aside_ = nullptr;
};

}  // namespace vprof
