// Pipelines over pooled connections to one server, to the primary among replicas, or to the nodes
// of a cluster.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "store/valkey/connection.hpp"

namespace widelane::storage::valkey {

/// Of the 16,384 that a cluster shares out.
unsigned slot_of(std::string_view key);

/// An error that a server gave in reply.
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

  /// It connects on first use.
  Cluster(Address address, double timeout);

  [[nodiscard]] const Address& address() const { return address_; }

  /// Sends each command to its key's node, and follows redirections. If a node fails, the others'
  /// replies still come. Its own commands are sent once more if another node has taken its place,
  /// and otherwise the failure is thrown.
  void run(std::span<const Command> commands, const OnReply& on_reply,
           ReadProgress* progress = nullptr);
  /// An error in reply is thrown.
  Reply call(const Node& node, const Command& command);
  std::vector<Node> masters();

 private:
  class Lease;
  struct NodeState {
    std::vector<std::unique_ptr<Connection>> idle;
    /// After a timeout, calls fail at once until then.
    double backoff_until = 0;
    double backoff_seconds = 0;
  };

  /// By the last slot of each range. A lone server has one range.
  using SlotMap = std::map<unsigned, Node>;
  struct Unanswered {
    std::vector<std::size_t> commands;
    std::exception_ptr first_failure;
    /// The nodes which said that they are not, or not yet, the ones to ask.
    std::set<Node> demoted;
  };

  [[nodiscard]] Node node_for(std::string_view key);
  /// Finds out anew which node has which keys, if that may have changed.
  SlotMap refresh_slots();
  SlotMap query_slots(std::vector<Node> candidates);
  /// A replica's primary is added to `candidates`, once a replica has refused a write.
  bool is_replica(const Node& node, std::vector<Node>& candidates);
  /// One try of the commands with these indices.
  Unanswered pipeline(std::span<const Command> commands, std::span<const std::size_t> indices,
                      const OnReply& on_reply, ReadProgress* progress);
  Reply follow(Reply reply, Node node, const Command& command, ReadProgress* progress);
  void note_failure(const Node& node, bool is_timeout);

  Address address_;
  double timeout_;
  std::shared_ptr<SSL_CTX> tls_;
  std::mutex mutex_;
  std::map<Node, NodeState> nodes_;
  /// Empty until a survey.
  SlotMap slots_;
  bool is_outdated_ = true;
  std::atomic<bool> has_met_a_replica_{false};
};

}  // namespace widelane::storage::valkey
