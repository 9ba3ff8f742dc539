// Commands and replies on one socket. hiredis parses the replies. Values go around it, so that
// they are never copied.
#pragma once

#include <hiredis/hiredis.h>

#include "store/engine.hpp"
#include "store/valkey/socket.hpp"

namespace widelane::storage::valkey {

struct Command {
  /// The second is the key, which chooses the node.
  std::vector<std::string> words;
  /// A value, which comes after the key.
  const std::vector<Bytes>* value = nullptr;
  /// Where a value in reply goes.
  const Engine::Read* read = nullptr;
};

struct Reply {
  /// Null if it was a value for the command's `read`.
  std::shared_ptr<const redisReply> parsed{};
  bool was_refused = false;

  [[nodiscard]] bool is(int type) const { return parsed && parsed->type == type; }
  /// Empty unless it is an error.
  [[nodiscard]] std::string_view error() const;
};

/// Empty unless it is a text.
std::string_view text_of(const redisReply* reply);
std::span<redisReply* const> items_of(const redisReply* reply);

class Connection {
 public:
  /// Logs in, and selects the database.
  Connection(const Node& node, const Address& address, SSL_CTX* tls, Deadline& deadline);

  /// Short commands wait in a buffer until the next flush() or receive().
  void send(const Command& command, Deadline& deadline);
  void flush(Deadline& deadline);
  Reply receive(const Command& command, Deadline& deadline, ReadProgress* progress = nullptr);
  Reply call(const Command& command, Deadline& deadline);

  [[nodiscard]] bool is_stale() const { return !unread_.empty() || socket_.is_stale(); }

 private:
  /// Up to a line feed, or as much as there is.
  std::string_view take_line(Deadline& deadline);
  void take(std::span<std::byte> into, Deadline& deadline, ReadProgress* progress);
  Reply take_value(u64 size, const Engine::Read& read, Deadline& deadline, ReadProgress* progress);

  Socket socket_;
  std::unique_ptr<redisReader, void (*)(redisReader*)> reader_;
  std::string unsent_;
  std::vector<char> buffer_;
  std::string_view unread_;
};

}  // namespace widelane::storage::valkey
