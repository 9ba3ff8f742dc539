#include "store/valkey/socket.hpp"

#include <arpa/inet.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>
#include <vector>

#include "core/clock.hpp"
#include "core/units.hpp"
#include "store/openssl.hpp"
#include "widelane/interrupt.hpp"

namespace widelane::storage::valkey {
namespace {

constexpr double kSecondsAByte = 1e-5;
constexpr int kPollMilliseconds = 10;
// The seconds for which one address is tried alone at most, however long the timeout is.
constexpr double kLongestHeadStart = 0.25;
constexpr std::size_t kMostAtOnce = 1 << 30;

using Addresses = std::shared_ptr<addrinfo>;

[[noreturn]] void fail(int error) { throw Error(std::strerror(error)); }

[[noreturn]] void fail_tls(const std::string& what) {
  const unsigned long code = openssl().ERR_get_error();
  const char* reason = ERR_SYSTEM_ERROR(code) ? std::strerror(ERR_GET_REASON(code))
                                              : openssl().ERR_reason_error_string(code);
  openssl().ERR_clear_error();
  throw Error(what + ": " + (reason != nullptr ? reason : "the connection was closed"));
}

Addresses look_up(const Node& node) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(node.host.c_str(), std::to_string(node.port).c_str(), &hints, &found);
  if (error != 0) throw Error(gai_strerror(error));
  return {found, freeaddrinfo};
}

/// getaddrinfo() cannot be interrupted, so it runs on a detached thread, which is abandoned at the
/// deadline.
Addresses resolve(const Node& node, const Deadline& deadline) {
  if (is_numeric(node.host)) return look_up(node);
  std::packaged_task<Addresses()> task([node] { return look_up(node); });
  std::future<Addresses> answer = task.get_future();
  std::thread(std::move(task)).detach();
  while (answer.wait_for(std::chrono::milliseconds(kPollMilliseconds)) != std::future_status::ready)
    deadline.check();
  return answer.get();
}

/// Waits one polling interval at most. A connecting socket is writable once it has succeeded or
/// failed.
std::vector<Descriptor>::iterator first_writable(std::vector<Descriptor>& sockets) {
  std::vector<pollfd> watched;
  watched.reserve(sockets.size());
  for (const Descriptor& each : sockets) watched.push_back({each.get(), POLLOUT, 0});
  if (poll(watched.data(), watched.size(), kPollMilliseconds) <= 0) return sockets.end();
  const auto ready = std::ranges::find_if(watched, [](pollfd each) { return each.revents != 0; });
  return sockets.begin() + (ready - watched.begin());
}

/// A BIO that sends with MSG_NOSIGNAL. OpenSSL's own socket BIO would raise SIGPIPE on a closed
/// connection.
BIO* writer_without_sigpipe(int descriptor) {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* method = openssl().BIO_meth_new(
        openssl().BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "quiet socket");
    openssl().BIO_meth_set_write(method, [](BIO* bio, const char* data, int size) {
      const auto file =
          static_cast<int>(reinterpret_cast<std::intptr_t>(openssl().BIO_get_data(bio)));
      const auto sent = static_cast<int>(::send(file, data, size, MSG_NOSIGNAL));
      openssl().BIO_clear_retry_flags(bio);
      if (sent < 0 && (errno == EAGAIN || errno == EINTR)) openssl().BIO_set_retry_write(bio);
      return sent;
    });
    openssl().BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }();
  BIO* bio = openssl().BIO_new(kMethod);
  if (bio == nullptr) fail_tls("TLS");
  openssl().BIO_set_data(bio, reinterpret_cast<void*>(static_cast<std::intptr_t>(descriptor)));
  openssl().BIO_set_init(bio, 1);
  return bio;
}

}  // namespace

Deadline::Deadline(double timeout, const std::atomic<bool>* is_cancelled)
    : timeout_(timeout),
      is_cancelled_(is_cancelled),
      last_(now()),
      end_(last_ + 10 * timeout),
      paused_at_(last_) {}

void Deadline::pause() { paused_at_ = now(); }

void Deadline::resume() {
  last_ = now();
  end_ += last_ - paused_at_;
}

void Deadline::moved(u64 bytes) {
  last_ = now();
  end_ += kSecondsAByte * static_cast<double>(bytes);
}

double Deadline::seconds_left() const { return std::min(last_ + timeout_, end_) - now(); }

void Deadline::check() const {
  check_interrupt();
  if (is_cancelled_ != nullptr && *is_cancelled_) throw Error("cancelled");
  if (now() > last_ + timeout_) throw Timeout("no answer for " + format_seconds(timeout_));
  if (now() > end_) throw Timeout("it answers more slowly than 100 kB/s");
}

bool is_numeric(const std::string& host) {
  in6_addr any{};
  return inet_pton(AF_INET, host.c_str(), &any) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &any) == 1;
}

std::shared_ptr<SSL_CTX> tls_for(const Address& address) {
  if (!address.uses_tls) return {};
  std::shared_ptr<SSL_CTX> tls(openssl().SSL_CTX_new(openssl().TLS_client_method()),
                               openssl().SSL_CTX_free);
  if (!tls) fail_tls("TLS");
  openssl().SSL_CTX_set_min_proto_version(tls.get(), TLS1_2_VERSION);
  openssl().SSL_CTX_set_verify(tls.get(), SSL_VERIFY_PEER, nullptr);
  openssl().SSL_CTX_set_mode(tls.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  // An encrypted key fails to load, where OpenSSL's default would prompt on the terminal.
  openssl().SSL_CTX_set_default_passwd_cb(tls.get(), [](char*, int, int, void*) { return -1; });
  const int trusts = address.ca.empty()
                         ? openssl().SSL_CTX_set_default_verify_paths(tls.get())
                         : openssl().SSL_CTX_load_verify_file(tls.get(), address.ca.c_str());
  if (trusts != 1) fail_tls("cannot read its ca");
  if (address.certificate.empty()) return tls;
  const std::string& key = address.key.empty() ? address.certificate : address.key;
  if (openssl().SSL_CTX_use_certificate_chain_file(tls.get(), address.certificate.c_str()) != 1)
    fail_tls("cannot read its cert");
  if (openssl().SSL_CTX_use_PrivateKey_file(tls.get(), key.c_str(), SSL_FILETYPE_PEM) != 1)
    fail_tls("cannot read its key");
  return tls;
}

Descriptor connect_to_any(const addrinfo* addresses, Deadline& deadline) {
  int count = 0;
  for (const addrinfo* each = addresses; each != nullptr; each = each->ai_next) ++count;
  const double head_start = std::min(deadline.seconds_left() / count, kLongestHeadStart);
  std::vector<Descriptor> attempts;
  int error = EDESTADDRREQ;
  double next_due = 0;
  for (const addrinfo* next = addresses; next != nullptr || !attempts.empty();) {
    if (next != nullptr && now() >= next_due) {
      const addrinfo& address = *std::exchange(next, next->ai_next);
      Descriptor file(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
      if (!file ||
          (connect(file.get(), address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS)) {
        error = errno;
        continue;
      }
      attempts.push_back(std::move(file));
      next_due = now() + head_start;
    }
    const auto finished = first_writable(attempts);
    if (finished == attempts.end()) {
      deadline.check();
      continue;
    }
    socklen_t size = sizeof error;
    if (getsockopt(finished->get(), SOL_SOCKET, SO_ERROR, &error, &size) != 0) error = errno;
    if (error == 0) {
      deadline.moved(0);
      return std::move(*finished);
    }
    attempts.erase(finished);
    next_due = 0;
  }
  fail(error);
}

Socket::Socket(const Node& node, SSL_CTX* tls, const std::string& name, Deadline& deadline)
    : file_(connect_to_any(resolve(node, deadline).get(), deadline)),
      session_(nullptr, openssl().SSL_free) {
  const int on = 1;
  setsockopt(file_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (tls == nullptr) return;
  session_.reset(openssl().SSL_new(tls));
  SSL* session = session_.get();
  if (session == nullptr || openssl().SSL_set_rfd(session, file_.get()) != 1 ||
      openssl().SSL_set1_host(session, name.c_str()) != 1)
    fail_tls("TLS");
  openssl().SSL_set0_wbio(session, writer_without_sigpipe(file_.get()));
  if (!is_numeric(name)) openssl().SSL_set_tlsext_host_name(session, name.c_str());
  finish([&] { return openssl().SSL_connect(session); }, deadline);
}

void Socket::wait(short events, Deadline& deadline) const {
  pollfd watched{file_.get(), events, 0};
  for (int before = 0; poll(&watched, 1, kPollMilliseconds) <= 0;) {
    // On a slow link, the kernel is still sending long after send() has returned. A shrinking send
    // queue therefore counts as progress.
    int unsent = 0;
    ioctl(file_.get(), SIOCOUTQ, &unsent);
    if (unsent < std::exchange(before, unsent)) deadline.moved(0);
    deadline.check();
  }
}

int Socket::finish(const std::function<int()>& call, Deadline& deadline) {
  for (;;) {
    openssl().ERR_clear_error();
    const int result = call();
    if (result > 0) return result;
    const int why = openssl().SSL_get_error(session_.get(), result);
    if (why != SSL_ERROR_WANT_READ && why != SSL_ERROR_WANT_WRITE) fail_tls("TLS");
    wait(why == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT, deadline);
    deadline.check();
  }
}

void Socket::send(Bytes bytes, Deadline& deadline) {
  while (!bytes.empty()) {
    const auto size = static_cast<int>(std::min(bytes.size(), kMostAtOnce));
    const ssize_t sent =
        session_ ? finish([&] { return openssl().SSL_write(session_.get(), bytes.data(), size); },
                          deadline)
                 : ::send(file_.get(), bytes.data(), size, MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes = bytes.subspan(sent);
      deadline.moved(sent);
      deadline.check();
    } else if (errno == EAGAIN || errno == EINTR) {
      wait(POLLOUT, deadline);
    } else {
      fail(errno);
    }
  }
}

std::size_t Socket::receive(std::span<std::byte> into, Deadline& deadline) {
  const auto size = static_cast<int>(std::min(into.size(), kMostAtOnce));
  for (;;) {
    const ssize_t count =
        session_ ? finish([&] { return openssl().SSL_read(session_.get(), into.data(), size); },
                          deadline)
                 : recv(file_.get(), into.data(), size, 0);
    if (count == 0) throw Error("the server closed the connection");
    if (count > 0) {
      deadline.moved(count);
      deadline.check();
      return count;
    }
    if (errno != EAGAIN && errno != EINTR) fail(errno);
    wait(POLLIN, deadline);
  }
}

bool Socket::is_stale() const {
  pollfd watched{file_.get(), POLLIN, 0};
  return poll(&watched, 1, 0) != 0;
}

}  // namespace widelane::storage::valkey
