// Pipelines over pooled connections to one server, or to the nodes of a cluster.
#pragma once

#include <map>
#include <mutex>

#include "store/valkey/connection.hpp"

namespace widelane::storage::valkey {

/// Of the 16,384 that a cluster shares out.
unsigned slot_of(std::string_view key);

class Cluster {
 public:
  using OnReply = std::function<void(std::size_t index, const Reply& reply)>;

  /// It connects on first use.
  Cluster(Address address, double timeout);

  [[nodiscard]] const Address& address() const { return address_; }

  /// Sends each command to its key's node, and follows redirections. Replies come in order. If a
  /// node fails, the others' replies still come, and then that is thrown.
  void run(std::span<const Command> commands, const OnReply& on_reply,
           Transfer* transfer = nullptr);
  /// An error in reply is thrown.
  Reply call(const Node& node, const Command& command);
  std::vector<Node> masters();

 private:
  class Lease;
  struct Known {
    std::vector<std::unique_ptr<Connection>> idle;
    /// After a timeout, calls fail at once until then.
    double rests_until = 0;
    double last_rest = 0;
  };

  [[nodiscard]] Node node_for(std::string_view key);
  /// Asks the first node that answers.
  void survey();
  void adopt(const Reply& slots, const Node& asked);
  Reply follow(Reply reply, Node node, const Command& command, Transfer* transfer);
  void note_failure(const Node& node, bool is_timeout);

  Address address_;
  double timeout_;
  std::shared_ptr<SSL_CTX> tls_;
  std::mutex mutex_;
  std::map<Node, Known> nodes_;
  /// By the last slot of each range. Empty until a survey, and one range for a lone server.
  std::map<unsigned, Node> owners_;
  bool is_outdated_ = true;
};

}  // namespace widelane::storage::valkey
