#include "store/valkey/connection.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

namespace widelane::storage::valkey {
namespace {

constexpr std::size_t kBufferBytes = 16 << 10;
constexpr std::size_t kMostReplyBytes = 16 << 20;
constexpr u64 kMostValueBytes = 512 << 20;

/// Returns the name that the node's certificate must match. A cluster reports its nodes by IP
/// address, while their certificates are for the host name in the URL.
const std::string& certified_name(const Node& node, const Address& address) {
  const std::string& typed = address.seeds.front().host;
  return is_numeric(node.host) && !is_numeric(typed) ? typed : node.host;
}

std::optional<u64> length_in(std::string_view line, char kind) {
  u64 length = 0;
  if (!line.starts_with(kind) ||
      std::from_chars(line.begin() + 1, line.end(), length).ec != std::errc{})
    return {};
  return length;
}

}  // namespace

std::string_view Reply::error() const { return is(REDIS_REPLY_ERROR) ? text_of(parsed.get()) : ""; }

std::string_view text_of(const redisReply* reply) {
  return reply != nullptr && reply->str != nullptr ? std::string_view(reply->str, reply->len) : "";
}

std::span<redisReply* const> items_of(const redisReply* reply) {
  if (reply == nullptr || reply->type != REDIS_REPLY_ARRAY) return {};
  return {reply->element, reply->elements};
}

Connection::Connection(const Node& node, const Address& address, SSL_CTX* tls, Deadline& deadline)
    : socket_(node, tls, certified_name(node, address), deadline),
      reader_(redisReaderCreate(), redisReaderFree),
      buffer_(kBufferBytes) {
  if (!reader_) throw std::bad_alloc();
  if (!address.password.empty() || !address.user.empty()) {
    Command login{{"AUTH", address.password}};
    if (!address.user.empty()) login.words.insert(login.words.begin() + 1, address.user);
    // The server's error text is left out, because it may quote the password.
    if (!call(login, deadline).error().empty())
      throw Error("the server refused the user or the password");
  }
  if (address.database != 0 &&
      !call({{"SELECT", std::to_string(address.database)}}, deadline).error().empty()) {
    throw Error("the server has no database " + std::to_string(address.database));
  }
}

void Connection::send(const Command& command, Deadline& deadline) {
  const auto start_word = [&](std::size_t size) {
    unsent_.append("$").append(std::to_string(size)).append("\r\n");
  };
  unsent_.append("*")
      .append(std::to_string(command.words.size() + (command.value != nullptr ? 1 : 0)))
      .append("\r\n");
  for (std::size_t i = 0; i < command.words.size(); ++i) {
    start_word(command.words[i].size());
    unsent_.append(command.words[i]).append("\r\n");
    if (i != 1 || command.value == nullptr) continue;
    std::size_t size = 0;
    for (const Bytes piece : *command.value) size += piece.size();
    start_word(size);
    for (const Bytes piece : *command.value) {
      if (piece.size() < kBufferBytes) {
        unsent_.append(reinterpret_cast<const char*>(piece.data()), piece.size());
      } else {
        flush(deadline);
        socket_.send(piece, deadline);
      }
    }
    unsent_.append("\r\n");
  }
}

void Connection::flush(Deadline& deadline) {
  socket_.send(std::as_bytes(std::span(unsent_)), deadline);
  unsent_.clear();
}

Reply Connection::receive(const Command& command, Deadline& deadline, ReadProgress* progress) {
  flush(deadline);
  std::size_t total = 0;
  for (bool is_first = true;; is_first = false) {
    std::string line;
    while (!line.ends_with('\n') && total + line.size() <= kMostReplyBytes)
      line += take_line(deadline);
    total += line.size();
    // An array's length is checked here, because hiredis would allocate whatever length it claims.
    if (total > kMostReplyBytes || length_in(line, '*') > kMostReplyBytes / 16)
      throw Error("a reply is too long");
    if (const auto size = length_in(line, '$'); size && is_first && command.read != nullptr) {
      return take_value(*size, *command.read, deadline, progress);
    }
    void* parsed = nullptr;
    if (redisReaderFeed(reader_.get(), line.data(), line.size()) != REDIS_OK ||
        redisReaderGetReply(reader_.get(), &parsed) != REDIS_OK) {
      throw Error("the server does not speak Valkey's protocol");
    }
    if (parsed != nullptr) return {{static_cast<redisReply*>(parsed), freeReplyObject}};
  }
}

Reply Connection::call(const Command& command, Deadline& deadline) {
  send(command, deadline);
  return receive(command, deadline);
}

std::string_view Connection::take_line(Deadline& deadline) {
  if (unread_.empty())
    unread_ = {buffer_.data(),
               socket_.receive(std::as_writable_bytes(std::span(buffer_)), deadline)};
  const std::string_view line = unread_.substr(0, std::min(unread_.find('\n'), unread_.size()) + 1);
  unread_.remove_prefix(line.size());
  return line;
}

void Connection::take(std::span<std::byte> into, Deadline& deadline, ReadProgress* progress) {
  while (!into.empty()) {
    std::size_t count = std::min(into.size(), unread_.size());
    if (count > 0) {
      std::memcpy(into.data(), unread_.data(), count);
      unread_.remove_prefix(count);
    } else {
      count = socket_.receive(into, deadline);
    }
    into = into.subspan(count);
    if (progress != nullptr) progress->received += count;
  }
}

Reply Connection::take_value(u64 size, const PoolBackend::Read& read, Deadline& deadline,
                             ReadProgress* progress) {
  if (size > kMostValueBytes) throw Error("a reply is too long");
  const std::span<std::byte> buffer = read.buffer_for(size);
  take(buffer, deadline, progress);
  std::array<std::byte, 4096> waste;
  for (u64 left = size - buffer.size() + 2; left > 0;) {
    const auto some = std::span(waste).first(std::min<u64>(left, waste.size()));
    take(some, deadline, nullptr);
    left -= some.size();
  }
  return {nullptr, buffer.empty()};
}

}  // namespace widelane::storage::valkey
