// A non-blocking TCP connection, with or without TLS. Every wait on it is bounded by a deadline.
#pragma once

#include <netdb.h>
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

/// The time limits of one call. The call times out if no byte moves for `timeout` seconds, or if in
/// all it takes longer than ten timeouts plus the time of its bytes at 100 kB/s.
class Deadline {
 public:
  explicit Deadline(double timeout, const std::atomic<bool>* is_cancelled = nullptr);

  /// Records progress, which restarts the timeout.
  void moved(u64 bytes);
  /// Throws Timeout if a limit has passed, and also throws if the call was cancelled or
  /// interrupted.
  void check() const;
  /// The time until check() throws Timeout, if no byte moves.
  [[nodiscard]] double seconds_left() const;
  /// The time from pause() to resume() is spent by the caller, and does not count against the
  /// server.
  void pause();
  void resume();

 private:
  double timeout_;
  const std::atomic<bool>* is_cancelled_;
  double last_;
  double end_;
  double paused_at_;
};

/// Returns the TLS context, or null if the address uses none. Throws if a certificate or key cannot
/// be read.
std::shared_ptr<SSL_CTX> tls_for(const Address& address);

/// Connects to whichever of a host's addresses answers first, as in Happy Eyeballs. They are tried
/// in order. The next attempt starts when one fails, or has had its share of the timeout, so that a
/// dead IPv6 route falls back to IPv4. Earlier attempts stay open, in case they are only slow.
Descriptor connect_to_any(const addrinfo* addresses, Deadline& deadline);

class Socket {
 public:
  /// Connects. With TLS, the server's certificate must be valid for `name`.
  Socket(const Node& node, SSL_CTX* tls, const std::string& name, Deadline& deadline);

  void send(Bytes bytes, Deadline& deadline);
  /// Waits for at least one byte, and returns how many it received.
  std::size_t receive(std::span<std::byte> into, Deadline& deadline);
  /// Whether an idle socket is unusable, because the server has closed it or sent unrequested
  /// bytes.
  [[nodiscard]] bool is_stale() const;

 private:
  void wait(short events, Deadline& deadline) const;
  /// Retries an OpenSSL call, waiting for the socket in between, until it returns more than 0.
  int finish(const std::function<int()>& call, Deadline& deadline);

  Descriptor file_;
  std::unique_ptr<SSL, void (*)(SSL*)> session_;
};

bool is_numeric(const std::string& host);

}  // namespace widelane::storage::valkey
