// A hash multimap threaded through its entries: adding and removing cost the same however many there are.
#pragma once

#include <vector>

#include "recorder/state.h"

namespace vprof {

struct Link {
  const void* key = nullptr;
  Link* next = nullptr;
  Link** previous = nullptr;  // null while not in an index
  Save* save = nullptr;
};

// Needs g.lock.
class SaveIndex {
 public:
  void insert(Link& link, const void* key) {
    if (4 * size_ >= buckets_.size()) [[unlikely]] {
      grow();
    }
    link.key = key;
    push(link);
    ++size_;
    count_links(1);
  }

  void erase(Link& link) {
    if (link.previous != nullptr) {
      *link.previous = link.next;
      if (link.next != nullptr) {
        link.next->previous = link.previous;
      }
      link.previous = nullptr;
      --size_;
      count_links(-1);
    }
  }

  // Needs no lock: a stale address is as harmless as any other.
  void prefetch(const void* key) const {
    const uintptr_t address = table_.load(std::memory_order_relaxed) + sizeof(Link*) * index(key);
    __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
  }

  bool contains(const void* key) {
    Link* link = size_ ? bucket(key) : nullptr;
    while (link != nullptr && link->key != key) {
      link = link->next;
    }
    return link != nullptr;
  }

  // `visit` may erase the save that it is given.
  template <typename Visit>
  void for_each(const void* key, Visit&& visit) {
    for (Link *link = bucket(key), *next; link != nullptr; link = next) {
      next = link->next;
      if (link->key == key) {
        visit(*link->save);
      }
    }
  }

  void clear() {
    for (Link*& head : buckets_) {
      while (head != nullptr) {
        erase(*head);
      }
    }
  }

 private:
  static void count_links(ptrdiff_t change) {
    g.links.store(g.links.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
  }

  size_t index(const void* key) const {
    return reinterpret_cast<uintptr_t>(key) * 0x9E3779B97F4A7C15ull >> shift_.load(std::memory_order_relaxed);
  }
  Link*& bucket(const void* key) { return buckets_[index(key)]; }

  void push(Link& link) {
    Link*& head = bucket(link.key);
    link.next = head;
    link.previous = &head;
    if (head != nullptr) {
      head->previous = &link.next;
    }
    head = &link;
  }

  VPROF_RARE void grow() {
    --shift_;
    for (Link* link : std::exchange(buckets_, std::vector<Link*>(2 * buckets_.size()))) {
      while (link != nullptr) {
        push(*std::exchange(link, link->next));
      }
    }
    table_ = reinterpret_cast<uintptr_t>(buckets_.data());
  }

  std::vector<Link*> buckets_ = std::vector<Link*>(1024);
  std::atomic<uintptr_t> table_ = reinterpret_cast<uintptr_t>(buckets_.data());
  std::atomic<int> shift_ = 64 - 10;
  size_t size_ = 0;
};

}  // namespace vprof
