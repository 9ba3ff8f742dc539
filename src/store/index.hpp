// What a tier holds, and what it gives up first.
//
// Chunks stand in two queues by age: those that have been reused, and the rest. The reused age
// more slowly. A chunk is useless without its prefix, so it always stands ahead of its
// parent: it is added there, and a prefix is touched from its last chunk to its first. A note is
// passed over while its owner has chunks here, since they may be of no use without it, unless that
// owner has many notes.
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
    /// The bytes that had been added when it was last touched.
    u64 time;
  };

  /// How many times longer a reused chunk stays. At 1 this is plain LRU.
  static constexpr double kReuseWeight = 4;

  explicit Index(u64 capacity, double reuse_weight = kReuseWeight)
      : capacity_(capacity), reuse_weight_(reuse_weight) {}

  [[nodiscard]] const Item* find(Id id) const;
  [[nodiscard]] std::size_t size() const { return nodes_.size() - free_.size(); }
  [[nodiscard]] u64 bytes() const { return bytes_; }
  [[nodiscard]] u64 capacity() const { return capacity_; }
  void set_capacity(u64 capacity) { capacity_ = capacity; }
  /// Each queue from its oldest.
  void for_each(const std::function<void(const Item&)>& visit) const;

  /// What must go for a chunk to fit. Empty if the chunk is not worth it: its parent is missing, or
  /// would have to go first.
  [[nodiscard]] std::optional<std::vector<Id>> victims_for(Id parent, u64 bytes) const;
  /// Whether a chunk that is about to be added was here not long ago.
  [[nodiscard]] bool was_evicted_recently(Id id) const {
    return reuse_weight_ > 1 && ghosts_.may_have(id);
  }
  /// These ignore an id that is there already, or is not there.
  void add(Id id, Id parent, Owner owner, u64 bytes, bool is_reuse);
  void touch(Id id, bool is_reuse);
  void erase(Id id);
  /// Puts back what for_each() gave, in that order.
  void restore(const Item& item);
  /// Empties it, but for its capacity and its memory of what has gone.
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
  /// The slot that holds the id, or the empty one in which it would go.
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
  /// Open addressing, at most half full.
  std::vector<u32> slots_ = std::vector<u32>(16, kNone);
  std::array<Queue, 2> queues_;
  std::map<Owner, Counts> by_owner_;
  Ghosts ghosts_;
};

}  // namespace widelane::storage
