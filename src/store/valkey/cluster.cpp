#include "store/valkey/cluster.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/clock.hpp"

namespace widelane::storage::valkey {
namespace {

constexpr unsigned kSlots = 16384;
constexpr std::size_t kMostIdle = 16;
constexpr int kMostRedirections = 8;
// Replies that a server has yet to send count against its memory, so a pipeline limits the bytes
// and commands in flight.
constexpr u64 kMostBytesAsked = 12'000'000;
constexpr std::size_t kMostCommandsAsked = 1024;
constexpr double kLongestBackoff = 8;
constexpr auto kDemotions = std::to_array<std::string_view>(
    {"READONLY", "MASTERDOWN", "UNBLOCKED", "LOADING", "CLUSTERDOWN"});

/// Parses a reply to CLUSTER SLOTS. The result is empty if the node `asked` is not part of a
/// cluster.
std::map<unsigned, Node> parse_slots(const Reply& reply, const Node& asked) {
  std::map<unsigned, Node> slots;
  for (const redisReply* range : items_of(reply.parsed.get())) {
    const auto fields = items_of(range);
    if (fields.size() < 3 || items_of(fields[2]).size() < 2) continue;
    const std::string_view host = text_of(items_of(fields[2])[0]);
    slots[static_cast<unsigned>(fields[1]->integer)] = {
        host.empty() ? asked.host : std::string(host),
        static_cast<int>(items_of(fields[2])[1]->integer)};
  }
  return slots;
}

void add_candidate(std::vector<Node>& candidates, const Node& node) {
  if (std::ranges::find(candidates, node) == candidates.end()) candidates.push_back(node);
}

u64 expected_of(const Command& command) {
  return command.read != nullptr ? command.read->expected_bytes : 0;
}

}  // namespace

ErrorReply::ErrorReply(const Node& node, std::string_view reply)
    : Error(node.name() + ": " + std::string(reply.substr(0, 200))),
      code_(reply.substr(0, reply.find(' '))) {}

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

/// Borrows a pooled connection for one call. The connection is reused only if it has not failed and
/// no reply is outstanding on it.
class Cluster::Lease {
 public:
  Lease(Cluster& cluster, Node node, const ReadProgress* progress)
      : cluster_(cluster),
        node_(std::move(node)),
        progress_(progress),
        deadline_(cluster.timeout_, progress != nullptr ? &progress->is_cancelled : nullptr) {
    const std::scoped_lock lock(cluster.mutex_);
    NodeState& known = cluster.nodes_[node_];
    if (now() < known.backoff_until) failure_ = node_.name() + ": it did not answer just now";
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
    NodeState& known = cluster_.nodes_[node_];
    known.backoff_seconds = 0;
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

  /// Returns nothing if the node has failed.
  std::optional<Reply> receive(const Command& command, ReadProgress* progress) {
    std::optional<Reply> reply;
    attempt([&] { reply = connection_->receive(command, deadline_, progress); });
    --awaited_;
    return reply;
  }

  Reply call(const Command& command, ReadProgress* progress = nullptr) {
    send(command);
    if (auto reply = receive(command, progress)) return *reply;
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
      if (progress_ != nullptr && progress_->is_cancelled) return;
      cluster_.note_failure(node_, dynamic_cast<const Timeout*>(&error) != nullptr);
    }
  }

  Cluster& cluster_;
  Node node_;
  const ReadProgress* progress_;
  Deadline deadline_;
  std::unique_ptr<Connection> connection_;
  std::size_t awaited_ = 0;
  std::string failure_;
};

Cluster::Cluster(Address address, double timeout)
    : address_(std::move(address)), timeout_(timeout), tls_(tls_for(address_)) {}

void Cluster::note_failure(const Node& node, bool is_timeout) {
  const std::scoped_lock lock(mutex_);
  // A failover may follow, so the slot map must be read again.
  is_outdated_ = true;
  NodeState& known = nodes_[node];
  if (!is_timeout || now() < known.backoff_until) return;
  known.backoff_seconds =
      std::min(std::max(2 * known.backoff_seconds, timeout_ / 2), kLongestBackoff);
  known.backoff_until = now() + known.backoff_seconds;
}

Cluster::SlotMap Cluster::refresh_slots() {
  std::vector<Node> candidates = address_.seeds;
  {
    const std::scoped_lock lock(mutex_);
    if (!is_outdated_) return slots_;
    for (const auto& [last, node] : slots_) add_candidate(candidates, node);
  }
  SlotMap slots = query_slots(std::move(candidates));
  const std::scoped_lock lock(mutex_);
  is_outdated_ = false;
  return slots_ = std::move(slots);
}

Cluster::SlotMap Cluster::query_slots(std::vector<Node> candidates) {
  std::string failure;
  std::optional<Node> replica;
  const double start = now();
  for (std::size_t i = 0; i < candidates.size() && now() - start <= 2 * timeout_; ++i) {
    const Node node = candidates[i];
    try {
      SlotMap slots = parse_slots(Lease(*this, node, nullptr).call({{"CLUSTER", "SLOTS"}}), node);
      if (!slots.empty()) return slots;
      const bool has_choice = candidates.size() > 1 || has_met_a_replica_;
      if (!has_choice || !is_replica(node, candidates)) return {{kSlots - 1, node}};
      if (!replica) replica = node;
    } catch (const Error& error) {
      if (failure.empty()) failure = error.what();
    }
  }
  // Without a primary, a replica still serves reads.
  if (replica) return {{kSlots - 1, *replica}};
  throw Error(failure);
}

bool Cluster::is_replica(const Node& node, std::vector<Node>& candidates) {
  Lease lease(*this, node, nullptr);
  const Reply role = lease.call({{"ROLE"}});
  if (const auto fields = items_of(role.parsed.get()); !fields.empty()) {
    if (text_of(fields[0]) != "slave" || fields.size() < 3) return false;
    if (has_met_a_replica_)
      add_candidate(candidates,
                    {std::string(text_of(fields[1])), static_cast<int>(fields[2]->integer)});
    return true;
  }
  // ACLs often forbid ROLE. They cannot forbid HELLO, which gives the role but not the primary's
  // address.
  const Reply hello = lease.call({{"HELLO", "2"}});
  return std::ranges::any_of(items_of(hello.parsed.get()),
                             [](const redisReply* item) { return text_of(item) == "replica"; });
}

Node Cluster::node_for(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  const auto owner = slots_.size() == 1 ? slots_.begin() : slots_.lower_bound(slot_of(key));
  return (owner == slots_.end() ? slots_.begin() : owner)->second;
}

std::vector<Node> Cluster::masters() {
  {
    const std::scoped_lock lock(mutex_);
    is_outdated_ = true;
  }
  std::set<Node> nodes;
  for (const auto& [last, node] : refresh_slots()) nodes.insert(node);
  return {nodes.begin(), nodes.end()};
}

Reply Cluster::call(const Node& node, const Command& command) {
  Reply reply = Lease(*this, node, nullptr).call(command);
  if (!reply.error().empty()) throw ErrorReply(node, reply.error());
  return reply;
}

Reply Cluster::follow(Reply reply, Node node, const Command& command, ReadProgress* progress) {
  for (int hops = 0; hops < kMostRedirections; ++hops) {
    const std::string_view error = reply.error();
    const bool is_temporary = error.starts_with("ASK ");
    if (!is_temporary && !error.starts_with("MOVED ")) break;
    // In a redirection, an IPv6 address has no brackets, and an empty host means the same host.
    const std::string_view target = error.substr(error.rfind(' ') + 1);
    const std::string_view host = target.substr(0, target.rfind(':'));
    node = parse_node('[' + (host.empty() ? node.host : std::string(host)) + ']' +
                      std::string(target.substr(host.size())));
    if (!is_temporary) note_failure(node, false);
    Lease lease(*this, node, progress);
    if (is_temporary) lease.call({{"ASKING"}});
    reply = lease.call(command, progress);
  }
  // A key that holds another type than a string is reported as a damaged value.
  if (command.read != nullptr && reply.error().starts_with("WRONGTYPE")) return {nullptr, true};
  if (!reply.error().empty()) throw ErrorReply(node, reply.error());
  return reply;
}

void Cluster::run(std::span<const Command> commands, const OnReply& on_reply,
                  ReadProgress* progress) {
  if (commands.empty()) return;
  const SlotMap slots = refresh_slots();
  std::vector<std::size_t> all(commands.size());
  std::iota(all.begin(), all.end(), 0);
  Unanswered left = pipeline(commands, all, on_reply, progress);
  if (left.commands.empty()) return;
  if (progress != nullptr && progress->is_cancelled) std::rethrow_exception(left.first_failure);
  for (const Node& node : left.demoted) {
    has_met_a_replica_ = true;
    note_failure(node, false);
    // After a failover, a managed service points the same host name at the new primary. Only a new
    // connection reaches it, so the idle ones are closed.
    const std::scoped_lock lock(mutex_);
    nodes_[node].idle.clear();
  }
  bool has_moved = false;
  try {
    has_moved = refresh_slots() != slots || !left.demoted.empty();
  } catch (const Error&) {
    std::rethrow_exception(left.first_failure);
  }
  if (has_moved) left = pipeline(commands, left.commands, on_reply, progress);
  if (!left.commands.empty()) std::rethrow_exception(left.first_failure);
}

Cluster::Unanswered Cluster::pipeline(std::span<const Command> commands,
                                      std::span<const std::size_t> indices, const OnReply& on_reply,
                                      ReadProgress* progress) {
  std::map<Node, Lease> leases;
  std::vector<Lease*> lease_of;
  Unanswered left;
  u64 asked = 0;
  for (std::size_t next = 0; next < indices.size(); ++next) {
    if (lease_of.size() - next < kMostCommandsAsked / 2) {
      while (lease_of.size() < std::min(indices.size(), next + kMostCommandsAsked) &&
             asked < kMostBytesAsked) {
        const Command& command = commands[indices[lease_of.size()]];
        const Node node = node_for(command.words[1]);
        lease_of.push_back(&leases.try_emplace(node, *this, node, progress).first->second);
        lease_of.back()->send(command);
        asked += expected_of(command);
      }
      for (auto& [node, lease] : leases) lease.flush();
    }
    Lease& lease = *lease_of[next];
    const Command& command = commands[indices[next]];
    std::optional<Reply> reply = lease.receive(command, progress);
    asked -= expected_of(command);
    try {
      if (!reply) throw Error(lease.failure());
      reply = follow(*reply, lease.node(), command, progress);
    } catch (const Error& error) {
      const auto* error_reply = dynamic_cast<const ErrorReply*>(&error);
      if (error_reply != nullptr &&
          std::ranges::find(kDemotions, error_reply->code()) != kDemotions.end())
        left.demoted.insert(lease.node());
      if (left.commands.empty()) left.first_failure = std::current_exception();
      left.commands.push_back(indices[next]);
      continue;
    }
    on_reply(indices[next], *reply);
  }
  return left;
}

}  // namespace widelane::storage::valkey
