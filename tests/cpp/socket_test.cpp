// Connecting to a host name that has several addresses. Each address here is a socket on loopback.
#include "store/valkey/socket.hpp"

#include <gtest/gtest.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>

#include <cstring>
#include <future>
#include <thread>

#include "core/clock.hpp"

namespace widelane::storage::valkey {
namespace {

class Endpoint {
 public:
  enum class Behaviour { kAccepts, kRefuses, kIsSilent };

  explicit Endpoint(Behaviour behaviour) {
    address_.sin_family = AF_INET;
    address_.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address_;
    EXPECT_EQ(bind(socket_.get(), address(), size), 0);
    EXPECT_EQ(getsockname(socket_.get(), address(), &size), 0);
    if (behaviour != Behaviour::kRefuses) {
      EXPECT_EQ(listen(socket_.get(), 1), 0);
    }
    if (behaviour == Behaviour::kIsSilent) fill_backlog();
  }

  /// An element of a list such as getaddrinfo() returns.
  addrinfo before(addrinfo* next) {
    addrinfo entry{};
    entry.ai_family = AF_INET;
    entry.ai_addr = address();
    entry.ai_addrlen = sizeof address_;
    entry.ai_next = next;
    return entry;
  }

  [[nodiscard]] bool is_peer_of(const Descriptor& connection) const {
    sockaddr_in peer{};
    socklen_t size = sizeof peer;
    return getpeername(connection.get(), reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
           peer.sin_port == address_.sin_port;
  }

  /// A silent endpoint then answers the next retransmission of a SYN.
  void empty_backlog() {
    for (std::size_t i = 0; i < clients_.size(); ++i) {
      const Descriptor accepted(accept(socket_.get(), nullptr, nullptr));
    }
  }

 private:
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&address_); }

  /// The kernel drops every SYN for a listener whose backlog is full, as a dead route does.
  void fill_backlog() {
    while (clients_.size() < 16) {
      Descriptor client(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
      std::ignore = connect(client.get(), address(), sizeof address_);
      pollfd watched{client.get(), POLLOUT, 0};
      if (poll(&watched, 1, 200) == 0) return;
      clients_.push_back(std::move(client));
    }
    ADD_FAILURE() << "the backlog does not fill";
  }

  Descriptor socket_{socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0)};
  sockaddr_in address_{};
  std::vector<Descriptor> clients_;
};

using enum Endpoint::Behaviour;

Descriptor connect_to(Endpoint& first, Endpoint& second, double timeout) {
  addrinfo tail = second.before(nullptr);
  const addrinfo head = first.before(&tail);
  Deadline deadline(timeout);
  return connect_to_any(&head, deadline);
}

TEST(Connecting, PrefersTheFirstAddress) {
  Endpoint first(kAccepts), second(kAccepts);
  EXPECT_TRUE(first.is_peer_of(connect_to(first, second, 5)));
}

TEST(Connecting, GoesOnFromAnAddressThatRefuses) {
  Endpoint first(kRefuses), second(kAccepts);
  EXPECT_TRUE(second.is_peer_of(connect_to(first, second, 5)));
}

TEST(Connecting, GoesOnFromASilentAddressWithinAnyTimeout) {
  Endpoint first(kIsSilent), second(kAccepts);
  EXPECT_TRUE(second.is_peer_of(connect_to(first, second, 0.24)));
  const double start = now();
  EXPECT_TRUE(second.is_peer_of(connect_to(first, second, 20)));
  EXPECT_LT(now() - start, 5);
}

TEST(Connecting, KeepsWaitingForASlowAddressWhenTheNextRefuses) {
  Endpoint first(kIsSilent), second(kRefuses);
  [[maybe_unused]] const auto waking = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(Seconds(0.5));
    first.empty_backlog();
  });
  EXPECT_TRUE(first.is_peer_of(connect_to(first, second, 10)));
}

TEST(Connecting, TimesOutOnlyIfSomeAddressIsSilent) {
  Endpoint silent(kIsSilent), refusing(kRefuses);
  EXPECT_THROW(connect_to(silent, silent, 0.1), Timeout);
  EXPECT_THROW(connect_to(silent, refusing, 0.1), Timeout);
  try {
    connect_to(refusing, refusing, 5);
    ADD_FAILURE() << "it connected";
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), std::strerror(ECONNREFUSED));
  }
}

}  // namespace
}  // namespace widelane::storage::valkey
