#include "store/index.hpp"

#include <algorithm>
#include <utility>

#include "format/checksum.hpp"

namespace widelane::storage {

std::size_t Index::home_of(Id id) const { return scramble(id.low ^ id.high) & (slots_.size() - 1); }

std::size_t Index::slot_of(Id id) const {
  std::size_t slot = home_of(id);
  while (slots_[slot] != kNone && nodes_[slots_[slot]].item.id != id)
    slot = (slot + 1) & (slots_.size() - 1);
  return slot;
}

const Index::Item* Index::find(Id id) const {
  const u32 node = node_of(id);
  return node == kNone ? nullptr : &nodes_[node].item;
}

void Index::for_each(const std::function<void(const Item&)>& visit) const {
  for (const Queue& queue : queues_) {
    for (u32 node = queue.oldest; node != kNone; node = nodes_[node].newer)
      visit(nodes_[node].item);
  }
}

bool Index::is_spared(const Item& item) const {
  // Without this limit, an owner that writes a note for each prompt would fill the tier with notes.
  constexpr u32 kMostSparedNotes = 64;
  if (!item.id.is_note()) return false;
  const Counts& counts = by_owner_.at(item.owner);
  return counts.chunks > 0 && counts.notes <= kMostSparedNotes;
}

std::optional<std::vector<Id>> Index::victims_for(Id parent, u64 bytes) const {
  if (bytes > capacity_ || (parent != Id{} && find(parent) == nullptr)) return {};
  std::vector<Id> victims;
  std::array next{queues_[0].oldest, queues_[1].oldest};
  const auto age = [&](std::size_t queue) {
    if (next[queue] == kNone) return -1.0;
    return static_cast<double>(time_ - nodes_[next[queue]].item.time) /
           (queue == 0 ? 1 : reuse_weight_);
  };
  std::vector<const Item*> spared;
  for (u64 held = bytes_; held > capacity_ - bytes;) {
    if (next[0] == kNone && next[1] == kNone) {
      victims.push_back(spared.back()->id);
      held -= spared.back()->bytes;
      spared.pop_back();
      continue;
    }
    u32& chosen = next[age(0) >= age(1) ? 0 : 1];
    const Node& node = nodes_[chosen];
    if (node.item.id == parent) return {};
    chosen = node.newer;
    if (is_spared(node.item)) {
      spared.push_back(&node.item);
      continue;
    }
    victims.push_back(node.item.id);
    held -= node.item.bytes;
  }
  return victims;
}

void Index::add(Id id, Id parent, Owner owner, u64 bytes, bool is_reuse) {
  time_ += bytes;
  const u32 above = node_of(parent);
  if (above == kNone) return insert({id, owner, bytes, is_reuse, time_}, kNone);
  const Item& parent_item = nodes_[above].item;
  const bool is_reused = is_reuse && parent_item.is_reused != 0;
  insert({id, owner, bytes, is_reused, parent_item.time},
         is_reused == (parent_item.is_reused != 0) ? above : kNone);
}

void Index::reset() {
  Index empty(capacity_, reuse_weight_);
  empty.ghosts_ = std::move(ghosts_);
  *this = std::move(empty);
}

void Index::restore(const Item& item) {
  time_ = std::max(time_, item.time);
  insert(item, kNone);
}

void Index::touch(Id id, bool is_reuse) {
  const u32 node = node_of(id);
  if (node == kNone) return;
  unlink(node);
  Item& item = nodes_[node].item;
  item.time = time_;
  if (is_reuse && reuse_weight_ > 1) item.is_reused = 1;
  link(node, kNone);
}

void Index::erase(Id id) {
  std::size_t hole = slot_of(id);
  const u32 node = slots_[hole];
  if (node == kNone) return;
  ghosts_.add(id, size());
  unlink(node);
  const Item& item = nodes_[node].item;
  bytes_ -= item.bytes;
  Counts& counts = by_owner_[item.owner];
  --counts.of(id);
  if (counts.notes == 0 && counts.chunks == 0) by_owner_.erase(item.owner);
  free_.push_back(node);
  // Backward-shift deletion: an entry that linear probing placed past the hole moves back into it.
  const std::size_t mask = slots_.size() - 1;
  for (std::size_t slot = (hole + 1) & mask; slots_[slot] != kNone; slot = (slot + 1) & mask) {
    if (((slot - home_of(nodes_[slots_[slot]].item.id)) & mask) < ((slot - hole) & mask)) continue;
    slots_[hole] = slots_[slot];
    hole = slot;
  }
  slots_[hole] = kNone;
}

void Index::insert(const Item& item, u32 ahead_of) {
  if (find(item.id) != nullptr) return;
  if (2 * (size() + 1) > slots_.size()) {
    std::vector<u32> old(2 * slots_.size(), kNone);
    old.swap(slots_);
    for (const u32 node : old) {
      if (node != kNone) slots_[slot_of(nodes_[node].item.id)] = node;
    }
  }
  if (free_.empty()) {
    free_.push_back(nodes_.size());
    nodes_.emplace_back();
  }
  const u32 node = free_.back();
  free_.pop_back();
  nodes_[node].item = item;
  slots_[slot_of(item.id)] = node;
  bytes_ += item.bytes;
  Counts& counts = by_owner_[item.owner];
  ++counts.of(item.id);
  link(node, ahead_of);
}

void Index::link(u32 node, u32 ahead_of) {
  Node& own = nodes_[node];
  Queue& queue = queues_[own.item.is_reused];
  own.newer = ahead_of;
  own.older = std::exchange(ahead_of == kNone ? queue.newest : nodes_[ahead_of].older, node);
  if (own.older == kNone) {
    queue.oldest = node;
  } else {
    nodes_[own.older].newer = node;
  }
}

void Index::unlink(u32 node) {
  const Node& own = nodes_[node];
  Queue& queue = queues_[own.item.is_reused];
  if (own.older == kNone) {
    queue.oldest = own.newer;
  } else {
    nodes_[own.older].newer = own.newer;
  }
  if (own.newer == kNone) {
    queue.newest = own.older;
  } else {
    nodes_[own.newer].older = own.older;
  }
}

}  // namespace widelane::storage
