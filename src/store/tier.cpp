#include "store/tier.hpp"

#include <charconv>
#include <cstdlib>

#include "core/gpu.hpp"
#include "core/units.hpp"
#include "store/disk_tier.hpp"
#include "store/pool_tier.hpp"
#include "store/valkey/valkey.hpp"

namespace widelane::storage {
namespace {

std::filesystem::path home() {
  const char* path = std::getenv("HOME");
  if (path == nullptr || *path == '\0') throw Error("HOME is not set, so name a folder");
  return path;
}

u64 capacity_in(std::string_view text) {
  const u64 bytes = parse_bytes(text);
  if (bytes == 0) throw Error("its size must be above 0");
  return bytes;
}

std::unique_ptr<Tier> disk_in(std::string_view text, double timeout, bool may_be_new) {
  std::optional<u64> capacity;
  // The last field is a size if it starts like a number and has no slash. A folder whose name looks
  // like a size is therefore written with a trailing slash.
  const std::size_t colon = text.rfind(':');
  const std::string_view end = text.substr(colon + 1);
  if (end.find_first_of("0123456789-") == 0 && end.find('/') == std::string_view::npos) {
    capacity = capacity_in(end);
    text = text.substr(0, colon == std::string_view::npos ? 0 : colon);
  }
  std::filesystem::path path = text;
  if (text.starts_with("~/")) path = home() / text.substr(2);
  if (text.empty()) {
    const char* cache = std::getenv("XDG_CACHE_HOME");
    path = (cache != nullptr && *cache == '/' ? cache : home() / ".cache") / "widelane";
  }
  std::error_code unknown;
  const std::filesystem::path own = std::filesystem::absolute(path, unknown) / "widelane-store";
  if (!may_be_new && !std::filesystem::exists(own, unknown))
    throw Error("there is no store in " + path.string());
  return disk_tier(std::make_unique<Folder>(own), may_be_new ? capacity : std::nullopt, timeout);
}

std::unique_ptr<Tier> gpu_in(std::string_view text) {
  int index = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), index);
  const std::string_view rest = text.substr(end - text.data());
  const bool has_index = error == std::errc() && index >= 0 && rest.starts_with(':');
  const Device device = Device::cuda(has_index ? index : 0);
  const u64 capacity = capacity_in(has_index ? rest.substr(1) : text);
  const gpu::Scope usable(device);
  return memory_tier(capacity, device);
}

std::unique_ptr<Tier> tier_in(std::string_view spec, double timeout, bool may_be_new) {
  if (spec.find('\0') != std::string_view::npos) throw Error("it holds a null character");
  const std::size_t colon = std::min(spec.find(':'), spec.size());
  const std::string kind = fold_case(spec.substr(0, colon));
  const std::string_view rest = spec.substr(std::min(colon + 1, spec.size()));
  if (!may_be_new && (kind == "ram" || kind == "gpu"))
    throw Error("memory belongs to the process that has the store open");
  // This catches several tiers joined in one string. It would otherwise create a folder, and later
  // print its path, with the pool's password in the name.
  if ((kind == "ram" || kind == "gpu" || kind == "disk") && rest.find("://") != rest.npos)
    throw Error("it holds a URL after " + kind + ": give each tier by itself, in a list");
  if (kind == "ram") return memory_tier(capacity_in(rest), Device::cpu());
  if (kind == "gpu") return gpu_in(rest);
  if (kind == "disk") return disk_in(rest, timeout, may_be_new);
  if (kind == "valkey" || kind == "valkeys" || kind == "redis" || kind == "rediss") {
    return pool_tier(valkey_backend(spec, timeout));
  }
  if (kind == "mooncake")
    throw Error("Mooncake is reached through its Python package, and so from Python");
  throw Error(
      "it must start with gpu:, ram:, disk:, valkey://, valkeys://, redis://, rediss:// or "
      "mooncake://");
}

}  // namespace

ReadResult parse_result(const Buffer& buffer, const Name& name) {
  try {
    return {Chunk::parse(buffer, name.id)};
  } catch (const FormatError& error) {
    return {{}, error.what()};
  }
}

std::unique_ptr<Tier> open_tier(std::string_view spec, double timeout) {
  return tier_in(spec, timeout, true);
}

std::unique_ptr<Tier> open_existing_tier(std::string_view spec, double timeout) {
  return tier_in(spec, timeout, false);
}

}  // namespace widelane::storage
