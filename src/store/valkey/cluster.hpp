// Sends pipelined commands over pooled connections: to a single server, to the primary among
// replicas, or to the nodes of a cluster.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "store/valkey/connection.hpp"

namespace widelane::storage::valkey {

/// Returns the key's hash slot, one of the 16,384 that a cluster divides among its nodes.
unsigned slot_of(std::string_view key);

/// An error reply from a server, as opposed to a failure of the connection.
class ErrorReply : public Error {
 public:
  ErrorReply(const Node& node, std::string_view reply);

  /// The reply's first word, such as "OOM".
  [[nodiscard]] const std::string& code() const { return code_; }

 private:
  std::string code_;
};

class Cluster {
 public:
  using OnReply = std::function<void(std::size_t index, const Reply& reply)>;

  /// Connections are opened on first use.
  Cluster(Address address, double timeout);

  [[nodiscard]] const Address& address() const { return address_; }

  /// Sends each command to its key's node, and follows redirections. If one node fails, the other
  /// nodes' replies are still delivered. The failed node's commands are retried once if another
  /// node has replaced it, and otherwise the failure is thrown.
  void run(std::span<const Command> commands, const OnReply& on_reply,
           ReadProgress* progress = nullptr);
  /// Sends one command to one node. An error reply is thrown as ErrorReply.
  Reply call(const Node& node, const Command& command);
  std::vector<Node> masters();

 private:
  class Lease;
  struct NodeState {
    std::vector<std::unique_ptr<Connection>> idle;
    /// Exponential backoff: after a timeout, calls to the node fail immediately until this time.
    double backoff_until = 0;
    double backoff_seconds = 0;
  };

  /// Maps the last slot of each range to the node that serves it. A single server has one range.
  using SlotMap = std::map<unsigned, Node>;
  struct Unanswered {
    std::vector<std::size_t> commands;
    std::exception_ptr first_failure;
    /// The nodes whose replies said that they are no longer, or not yet, a working primary.
    std::set<Node> demoted;
  };

  [[nodiscard]] Node node_for(std::string_view key);
  /// Returns the slot map, after querying it again if it is marked as outdated.
  SlotMap refresh_slots();
  SlotMap query_slots(std::vector<Node> candidates);
  /// Also adds a replica's primary to `candidates`, but only once some replica has refused a write.
  bool is_replica(const Node& node, std::vector<Node>& candidates);
  /// Makes one attempt at the commands with these indices, and returns those that failed.
  Unanswered pipeline(std::span<const Command> commands, std::span<const std::size_t> indices,
                      const OnReply& on_reply, ReadProgress* progress);
  Reply follow(Reply reply, Node node, const Command& command, ReadProgress* progress);
  void note_failure(const Node& node, bool is_timeout);

  Address address_;
  double timeout_;
  std::shared_ptr<SSL_CTX> tls_;
  std::mutex mutex_;
  std::map<Node, NodeState> nodes_;
  /// Empty until the first refresh_slots().
  SlotMap slots_;
  bool is_outdated_ = true;
  std::atomic<bool> has_met_a_replica_{false};
};

}  // namespace widelane::storage::valkey
