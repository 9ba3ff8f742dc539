#include "store/valkey/address.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "core/units.hpp"
#include "store/keys.hpp"

namespace widelane::storage::valkey {
namespace {

/// Returns the text before the first `mark`, and removes both from `text`.
std::string_view take_until(std::string_view& text, char mark) {
  const std::string_view first = text.substr(0, text.find(mark));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

std::string unescaped(std::string_view text) {
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte =
        text[i] == '%' ? from_hex<char>(fold_case(text.substr(i + 1, 2))) : std::nullopt;
    plain += byte.value_or(text[i]);
    if (byte) i += 2;
  }
  return plain;
}

int number_in(std::string_view text, int least, const char* what) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end() || value < least || value > 65535) {
    throw Error(std::string("its ") + what + " is not a number from " + std::to_string(least) +
                " to 65535");
  }
  return value;
}

void set_option(Address& address, std::string_view name, const std::string& value) {
  if (name == "ttl") {
    try {
      address.ttl_seconds = std::clamp(parse_seconds(value), 1e-3, 1e10);
    } catch (const Error&) {
      throw Error("its ttl is not a time such as 90s, 10min or 7d");
    }
  } else if (name == "ca" || name == "cert" || name == "key") {
    if (!address.uses_tls) throw Error("ca, cert and key need TLS: valkeys:// or rediss://");
    if (name == "ca") address.ca = value;
    if (name == "cert") address.certificate = value;
    if (name == "key") address.key = value;
  } else {
    throw Error("it has an option other than ttl, ca, cert and key");
  }
}

}  // namespace

std::string Node::name() const {
  return (host.find(':') == std::string::npos ? host : '[' + host + ']') + ':' +
         std::to_string(port);
}

Node parse_node(std::string_view text) {
  const bool is_bracketed = text.starts_with('[');
  if (is_bracketed) text.remove_prefix(1);
  Node node{std::string(take_until(text, is_bracketed ? ']' : ':'))};
  if (is_bracketed && text.starts_with(':')) text.remove_prefix(1);
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view(".-_:%").find(c) != std::string::npos;
  };
  if (node.host.empty() || !std::ranges::all_of(node.host, is_plain))
    throw Error("it names no host");
  if (!text.empty()) node.port = number_in(text, 1, "port");
  return node;
}

Address Address::parse(std::string_view url) {
  Address address;
  const std::string scheme = fold_case(take_until(url, ':'));
  address.uses_tls = scheme == "valkeys" || scheme == "rediss";
  if (!url.starts_with("//")) throw Error("it must go on with ://HOST:PORT");
  url.remove_prefix(2);
  // A password in the query is refused. If it contained an @, the rest of it would be parsed as the
  // host, and error messages print the host.
  if (url.find("?password=") != url.npos || url.find("&password=") != url.npos)
    throw Error("its password goes before the host, or in WIDELANE_POOL_PASSWORD");
  // The login ends at the last @, so that % is the only character that a password must escape.
  if (const std::size_t at = url.rfind('@'); at != std::string_view::npos) {
    std::string_view secret = url.substr(0, at);
    if (secret.find(':') != std::string_view::npos)
      address.user = unescaped(take_until(secret, ':'));
    address.password = unescaped(secret);
    url.remove_prefix(at + 1);
  }
  if (const char* given = std::getenv("WIDELANE_POOL_PASSWORD");
      given != nullptr && address.password.empty()) {
    address.password = given;
  }
  std::string_view path = take_until(url, '?');
  std::string_view hosts = take_until(path, '/');
  do {
    address.seeds.push_back(parse_node(take_until(hosts, ',')));
  } while (!hosts.empty());
  if (!path.empty()) address.database = number_in(path, 0, "database");
  while (!url.empty()) {
    std::string_view value = take_until(url, '&');
    const std::string_view name = take_until(value, '=');
    set_option(address, name, unescaped(value));
  }
  return address;
}

}  // namespace widelane::storage::valkey
