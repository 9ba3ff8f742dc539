#include "store/valkey/cluster.hpp"

#include <algorithm>
#include <set>

#include "core/clock.hpp"

namespace widelane::storage::valkey {
namespace {

constexpr unsigned kSlots = 16384;
constexpr std::size_t kMostIdle = 16;
constexpr int kMostRedirections = 8;
// What a server has yet to send counts against its memory.
constexpr u64 kMostBytesAsked = 12'000'000;
constexpr std::size_t kMostCommandsAsked = 1024;
constexpr double kLongestRest = 8;

[[noreturn]] void refuse(const Node& node, const Reply& reply) {
  throw Error(node.name() + ": " + std::string(reply.error().substr(0, 200)));
}

u64 expected_of(const Command& command) {
  return command.read != nullptr ? command.read->expected_bytes : 0;
}

}  // namespace

unsigned slot_of(std::string_view key) {
  const std::size_t open = key.find('{');
  const std::size_t close = key.find('}', open);
  if (close != std::string_view::npos && close > open + 1)
    key = key.substr(open + 1, close - open - 1);
  u16 crc = 0;
  for (const unsigned char byte : key) {
    crc ^= byte << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc & 0x8000) != 0 ? crc << 1 ^ 0x1021 : crc << 1;
  }
  return crc % kSlots;
}

/// A connection for one call. It goes back to the pool only if no reply is still to come on it.
class Cluster::Lease {
 public:
  Lease(Cluster& cluster, Node node, const Transfer* transfer)
      : cluster_(cluster),
        node_(std::move(node)),
        transfer_(transfer),
        deadline_(cluster.timeout_, transfer != nullptr ? &transfer->is_cancelled : nullptr) {
    const std::scoped_lock lock(cluster.mutex_);
    Known& known = cluster.nodes_[node_];
    if (now() < known.rests_until) failure_ = node_.name() + ": it did not answer just now";
    while (!connection_ && !known.idle.empty()) {
      if (!known.idle.back()->is_stale()) connection_ = std::move(known.idle.back());
      known.idle.pop_back();
    }
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    if (!connection_ || awaited_ > 0 || !failure_.empty()) return;
    const std::scoped_lock lock(cluster_.mutex_);
    Known& known = cluster_.nodes_[node_];
    known.last_rest = 0;
    if (known.idle.size() < kMostIdle) known.idle.push_back(std::move(connection_));
  }

  [[nodiscard]] const Node& node() const { return node_; }
  [[nodiscard]] const std::string& failure() const { return failure_; }

  void send(const Command& command) {
    ++awaited_;
    attempt([&] { connection_->send(command, deadline_); });
  }

  void flush() {
    attempt([&] { connection_->flush(deadline_); });
  }

  /// Empty if the node has failed.
  std::optional<Reply> receive(const Command& command, Transfer* transfer) {
    std::optional<Reply> reply;
    attempt([&] { reply = connection_->receive(command, deadline_, transfer); });
    --awaited_;
    return reply;
  }

  Reply call(const Command& command, Transfer* transfer = nullptr) {
    send(command);
    if (auto reply = receive(command, transfer)) return *reply;
    throw Error(failure_);
  }

 private:
  template <class Work>
  void attempt(const Work& work) {
    if (!failure_.empty()) return;
    deadline_.resume();
    try {
      if (!connection_)
        connection_ =
            std::make_unique<Connection>(node_, cluster_.address_, cluster_.tls_.get(), deadline_);
      work();
      deadline_.pause();
    } catch (const Error& error) {
      failure_ = node_.name() + ": " + error.what();
      if (transfer_ != nullptr && transfer_->is_cancelled) return;
      cluster_.note_failure(node_, dynamic_cast<const Timeout*>(&error) != nullptr);
    }
  }

  Cluster& cluster_;
  Node node_;
  const Transfer* transfer_;
  Deadline deadline_;
  std::unique_ptr<Connection> connection_;
  std::size_t awaited_ = 0;
  std::string failure_;
};

Cluster::Cluster(Address address, double timeout)
    : address_(std::move(address)), timeout_(timeout), tls_(tls_for(address_)) {}

void Cluster::note_failure(const Node& node, bool is_timeout) {
  const std::scoped_lock lock(mutex_);
  // Another node may take its place.
  is_outdated_ = true;
  Known& known = nodes_[node];
  if (!is_timeout || now() < known.rests_until) return;
  known.last_rest = std::min(std::max(2 * known.last_rest, timeout_ / 2), kLongestRest);
  known.rests_until = now() + known.last_rest;
}

void Cluster::survey() {
  std::vector<Node> candidates = address_.seeds;
  {
    const std::scoped_lock lock(mutex_);
    if (!is_outdated_) return;
    for (const auto& [last, node] : owners_) {
      if (std::ranges::find(candidates, node) == candidates.end()) candidates.push_back(node);
    }
  }
  std::string failure;
  const double start = now();
  for (const Node& node : candidates) {
    if (now() - start > 2 * timeout_) break;
    try {
      return adopt(Lease(*this, node, nullptr).call({{"CLUSTER", "SLOTS"}}), node);
    } catch (const Error& error) {
      if (failure.empty()) failure = error.what();
    }
  }
  throw Error(failure);
}

void Cluster::adopt(const Reply& slots, const Node& asked) {
  std::map<unsigned, Node> owners;
  for (const redisReply* range : items_of(slots.parsed.get())) {
    const auto fields = items_of(range);
    if (fields.size() < 3 || items_of(fields[2]).size() < 2) continue;
    const std::string_view host = text_of(items_of(fields[2])[0]);
    owners[static_cast<unsigned>(fields[1]->integer)] = {
        host.empty() ? asked.host : std::string(host),
        static_cast<int>(items_of(fields[2])[1]->integer)};
  }
  if (owners.empty()) owners[kSlots - 1] = asked;
  const std::scoped_lock lock(mutex_);
  owners_ = std::move(owners);
  is_outdated_ = false;
}

Node Cluster::node_for(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  const auto owner = owners_.size() == 1 ? owners_.begin() : owners_.lower_bound(slot_of(key));
  return (owner == owners_.end() ? owners_.begin() : owner)->second;
}

std::vector<Node> Cluster::masters() {
  {
    const std::scoped_lock lock(mutex_);
    is_outdated_ = true;
  }
  survey();
  const std::scoped_lock lock(mutex_);
  std::set<Node> nodes;
  for (const auto& [last, node] : owners_) nodes.insert(node);
  return {nodes.begin(), nodes.end()};
}

Reply Cluster::call(const Node& node, const Command& command) {
  Reply reply = Lease(*this, node, nullptr).call(command);
  if (!reply.error().empty()) refuse(node, reply);
  return reply;
}

Reply Cluster::follow(Reply reply, Node node, const Command& command, Transfer* transfer) {
  for (int hops = 0; hops < kMostRedirections; ++hops) {
    const std::string_view error = reply.error();
    const bool is_temporary = error.starts_with("ASK ");
    if (!is_temporary && !error.starts_with("MOVED ")) break;
    // An IPv6 address comes without brackets, and the host may be left out.
    const std::string_view target = error.substr(error.rfind(' ') + 1);
    const std::string_view host = target.substr(0, target.rfind(':'));
    node = parse_node('[' + (host.empty() ? node.host : std::string(host)) + ']' +
                      std::string(target.substr(host.size())));
    if (!is_temporary) note_failure(node, false);
    Lease lease(*this, node, transfer);
    if (is_temporary) lease.call({{"ASKING"}});
    reply = lease.call(command, transfer);
  }
  // A key of another type is a damaged value.
  if (command.read != nullptr && reply.error().starts_with("WRONGTYPE")) return {nullptr, true};
  if (!reply.error().empty()) refuse(node, reply);
  return reply;
}

void Cluster::run(std::span<const Command> commands, const OnReply& on_reply, Transfer* transfer) {
  if (commands.empty()) return;
  survey();
  std::map<Node, Lease> leases;
  std::vector<Lease*> lease_of;
  std::string failure;
  u64 asked = 0;
  for (std::size_t next = 0; next < commands.size(); ++next) {
    if (lease_of.size() - next < kMostCommandsAsked / 2) {
      while (lease_of.size() < std::min(commands.size(), next + kMostCommandsAsked) &&
             asked < kMostBytesAsked) {
        const Command& command = commands[lease_of.size()];
        const Node node = node_for(command.words[1]);
        lease_of.push_back(&leases.try_emplace(node, *this, node, transfer).first->second);
        lease_of.back()->send(command);
        asked += expected_of(command);
      }
      for (auto& [node, lease] : leases) lease.flush();
    }
    Lease& lease = *lease_of[next];
    std::optional<Reply> reply = lease.receive(commands[next], transfer);
    asked -= expected_of(commands[next]);
    try {
      if (!reply) throw Error(lease.failure());
      reply = follow(*reply, lease.node(), commands[next], transfer);
    } catch (const Error& error) {
      if (failure.empty()) failure = error.what();
      continue;
    }
    on_reply(next, *reply);
  }
  if (!failure.empty()) throw Error(failure);
}

}  // namespace widelane::storage::valkey
