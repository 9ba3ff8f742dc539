// The RESP protocol on one socket. hiredis parses the replies, but values bypass it and move
// directly between the socket and the caller's memory.
#pragma once

#include <hiredis/hiredis.h>

#include "store/valkey/socket.hpp"
#include "widelane/pool.hpp"

namespace widelane::storage::valkey {

struct Command {
  /// The command's name and arguments. The second word is the key, which selects the node.
  std::vector<std::string> words;
  /// A value to send after the key, as a gather list.
  const std::vector<Bytes>* value = nullptr;
  /// Says where to receive the value that the command returns.
  const PoolBackend::Read* read = nullptr;
};

struct Reply {
  /// Null if the reply was a value, which went to the command's `read`.
  std::shared_ptr<const redisReply> parsed{};
  bool was_refused = false;

  [[nodiscard]] bool is(int type) const { return parsed && parsed->type == type; }
  /// The text of an error reply, or empty for any other reply.
  [[nodiscard]] std::string_view error() const;
};

/// The text of a reply, or empty if it has none.
std::string_view text_of(const redisReply* reply);
std::span<redisReply* const> items_of(const redisReply* reply);

class Connection {
 public:
  /// Connects, authenticates, and selects the database.
  Connection(const Node& node, const Address& address, SSL_CTX* tls, Deadline& deadline);

  /// Short commands wait in a buffer until the next flush() or receive().
  void send(const Command& command, Deadline& deadline);
  void flush(Deadline& deadline);
  Reply receive(const Command& command, Deadline& deadline, ReadProgress* progress = nullptr);
  Reply call(const Command& command, Deadline& deadline);

  [[nodiscard]] bool is_stale() const { return !unread_.empty() || socket_.is_stale(); }

 private:
  /// Returns the buffered bytes up to and including the next line feed, or all of them if there is
  /// none.
  std::string_view take_line(Deadline& deadline);
  void take(std::span<std::byte> into, Deadline& deadline, ReadProgress* progress);
  Reply take_value(u64 size, const PoolBackend::Read& read, Deadline& deadline,
                   ReadProgress* progress);

  Socket socket_;
  std::unique_ptr<redisReader, void (*)(redisReader*)> reader_;
  std::string unsent_;
  std::vector<char> buffer_;
  std::string_view unread_;
};

}  // namespace widelane::storage::valkey
