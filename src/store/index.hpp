// A tier's index of chunks, and its eviction policy.
//
// The policy is a segmented LRU with two queues: chunks that have been reused, which age more
// slowly, and the rest. A chunk is useless without its prefix, so it must be evicted before its
// parent. To keep that order, a chunk is inserted just on the older side of its parent, and a
// prefix is touched from its last chunk to its first.
//
// Eviction skips a note while its owner has chunks in the tier, since they may be useless without
// it, unless that owner has many notes.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "store/ghosts.hpp"

namespace widelane::storage {

class Index {
 public:
  struct Item {
    Id id;
    Owner owner;
    u64 bytes : 63;
    u64 is_reused : 1;
    /// When it was last touched, on a logical clock that counts the bytes added to the tier.
    u64 time;
  };

  /// A reused chunk stays this many times longer than others. A weight of 1 gives plain LRU.
  static constexpr double kReuseWeight = 4;

  explicit Index(u64 capacity, double reuse_weight = kReuseWeight)
      : capacity_(capacity), reuse_weight_(reuse_weight) {}

  [[nodiscard]] const Item* find(Id id) const;
  [[nodiscard]] std::size_t size() const { return nodes_.size() - free_.size(); }
  [[nodiscard]] u64 bytes() const { return bytes_; }
  [[nodiscard]] u64 capacity() const { return capacity_; }
  void set_capacity(u64 capacity) { capacity_ = capacity; }
  /// Visits the items that were not reused and then those that were, each from oldest to newest.
  void for_each(const std::function<void(const Item&)>& visit) const;

  /// Returns the ids to evict so that a chunk of `bytes` fits. Returns nothing if the chunk should
  /// be declined: it exceeds the capacity, or its parent is missing or would have to be evicted.
  [[nodiscard]] std::optional<std::vector<Id>> victims_for(Id parent, u64 bytes) const;
  /// Whether the id is on the ghost list, so that adding it again counts as a reuse.
  [[nodiscard]] bool was_evicted_recently(Id id) const {
    return reuse_weight_ > 1 && ghosts_.may_have(id);
  }
  /// add() ignores an id that is already present. touch() and erase() ignore one that is absent.
  void add(Id id, Id parent, Owner owner, u64 bytes, bool is_reuse);
  void touch(Id id, bool is_reuse);
  void erase(Id id);
  /// Inserts a saved item. Restoring items in the order of for_each() reproduces the queues.
  void restore(const Item& item);
  /// Removes every item, and keeps the capacity and the ghost list.
  void reset();

 private:
  static constexpr u32 kNone = ~u32{0};

  struct Node {
    Item item;
    u32 older = kNone;
    u32 newer = kNone;
  };

  struct Counts {
    u32 chunks = 0;
    u32 notes = 0;

    u32& of(Id id) { return id.is_note() ? notes : chunks; }
  };

  struct Queue {
    u32 oldest = kNone;
    u32 newest = kNone;
  };

  [[nodiscard]] std::size_t home_of(Id id) const;
  /// Returns the slot that holds the id, or the empty slot in which it would go.
  [[nodiscard]] std::size_t slot_of(Id id) const;
  [[nodiscard]] u32 node_of(Id id) const { return slots_[slot_of(id)]; }
  [[nodiscard]] bool is_spared(const Item& item) const;
  void insert(const Item& item, u32 ahead_of);
  void link(u32 node, u32 ahead_of);
  void unlink(u32 node);

  u64 capacity_;
  double reuse_weight_;
  u64 bytes_ = 0;
  u64 time_ = 0;
  std::deque<Node> nodes_;
  std::vector<u32> free_;
  /// A hash table of indices into `nodes_`, with linear probing. It is at most half full.
  std::vector<u32> slots_ = std::vector<u32>(16, kNone);
  std::array<Queue, 2> queues_;
  std::map<Owner, Counts> by_owner_;
  Ghosts ghosts_;
};

}  // namespace widelane::storage
