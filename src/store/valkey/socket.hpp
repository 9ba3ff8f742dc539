// A TCP connection, with or without TLS, on which nothing waits past its deadline.
#pragma once

#include <openssl/types.h>

#include <atomic>
#include <memory>

#include "core/descriptor.hpp"
#include "store/chunk.hpp"
#include "store/valkey/address.hpp"

namespace widelane::storage::valkey {

class Timeout : public Error {
 public:
  using Error::Error;
};

/// A call fails once nothing has moved for `timeout`, or it falls behind 100 kB/s by ten times
/// that.
class Deadline {
 public:
  explicit Deadline(double timeout, const std::atomic<bool>* is_cancelled = nullptr);

  void moved(u64 bytes);
  void check() const;
  /// Time between the two is the caller's own, and is not held against the server.
  void pause();
  void resume();

 private:
  double timeout_;
  const std::atomic<bool>* is_cancelled_;
  double last_;
  double end_;
  double paused_at_;
};

/// Null without TLS. Refuses files that cannot be read.
std::shared_ptr<SSL_CTX> tls_for(const Address& address);

class Socket {
 public:
  /// `name` is what the server's certificate must be for.
  Socket(const Node& node, SSL_CTX* tls, const std::string& name, Deadline& deadline);

  void send(Bytes bytes, Deadline& deadline);
  /// At least one byte.
  std::size_t receive(std::span<std::byte> into, Deadline& deadline);
  /// Whether the server has closed it, or sent what nobody asked for.
  [[nodiscard]] bool is_stale() const;

 private:
  void connect(const Node& node, Deadline& deadline);
  void wait(short events, Deadline& deadline) const;
  /// Repeats a call of OpenSSL's until it returns more than 0.
  int finish(const std::function<int()>& call, Deadline& deadline);

  Descriptor file_;
  std::unique_ptr<SSL, void (*)(SSL*)> session_;
};

bool is_numeric(const std::string& host);

}  // namespace widelane::storage::valkey
