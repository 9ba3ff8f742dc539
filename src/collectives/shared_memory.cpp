// The memory is a memfd, which other processes open through /proc/PID/fd. So it has no name that
// could outlive a process, and needs no room in /dev/shm. An address is "PID:FD:TOKEN".
#include "collectives/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <filesystem>
#include <random>
#include <regex>
#include <system_error>

#include "widelane/collectives.hpp"

namespace widelane {
namespace {

[[noreturn]] void fail_to(const std::string& action) {
  throw Error("cannot " + action +
              " the ranks' shared memory: " + std::generic_category().message(errno));
}

std::string name_for(const std::string& token) { return "widelane-" + token; }

Descriptor try_to_open(std::string_view address) {
  constexpr std::size_t kLongestAddress = 80;
  static const std::regex kForm("([0-9]+):([0-9]+):([0-9]+)");
  const std::string text(address);
  std::smatch parts;
  if (text.size() > kLongestAddress || !std::regex_match(text, parts, kForm))
    throw Error("'" + text.substr(0, kLongestAddress) + "' is not the address of a Rendezvous");
  // On another host, that process and descriptor are an unrelated program's. The random token in
  // the file's name tells which it is, before anything is opened.
  const std::string path = "/proc/" + parts[1].str() + "/fd/" + parts[2].str();
  std::error_code unreadable;
  const std::string target = std::filesystem::read_symlink(path, unreadable);
  if (target.find("memfd:" + name_for(parts[3]) + " ") == std::string::npos) return Descriptor();
  return Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace

Rendezvous::Rendezvous() {
  std::random_device random;
  std::string token;
  for (int i = 0; i < 4; ++i) token += std::to_string(random());
  descriptor_ = memfd_create(name_for(token).c_str(), MFD_CLOEXEC);
  if (descriptor_ < 0) fail_to("create");
  fchmod(descriptor_, S_IRUSR | S_IWUSR);
  address_ = std::to_string(getpid()) + ":" + std::to_string(descriptor_) + ":" + token;
}

Rendezvous::~Rendezvous() { close(descriptor_); }

bool Rendezvous::is_reachable(std::string_view address) {
  return static_cast<bool>(try_to_open(address));
}

namespace collectives {

Descriptor open_rendezvous(std::string_view address) {
  Descriptor file = try_to_open(address);
  if (!file) {
    throw Error(
        "cannot reach the ranks' shared memory: its Rendezvous is gone, or belongs to another "
        "host, container or user");
  }
  return file;
}

std::shared_ptr<std::byte> map_shared(const Descriptor& file, std::size_t bytes) {
  // Unlike ftruncate, this never shrinks a file that another rank has grown.
  if (fallocate(file.get(), 0, static_cast<off_t>(bytes - 1), 1) != 0) fail_to("grow");
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) fail_to("map");
  madvise(data, bytes, MADV_DONTFORK);
  return {static_cast<std::byte*>(data), [bytes](std::byte* own) { munmap(own, bytes); }};
}

}  // namespace collectives
}  // namespace widelane
