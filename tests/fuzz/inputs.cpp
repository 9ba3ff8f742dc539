#include "inputs.hpp"

#include <unistd.h>

#include <fstream>
#include <map>
#include <span>

namespace widelane::fuzzing {

namespace fs = std::filesystem;

fs::path golden_path(const fs::path& name) { return WIDELANE_GOLDEN / name; }

Seeds golden(const char* folder, const char* ending) {
  return [=] {
    std::map<fs::path, Bytes> sorted;
    for (const auto& entry : fs::recursive_directory_iterator(golden_path(folder))) {
      if (entry.is_regular_file() && entry.path().native().ends_with(ending))
        sorted[entry] = contents_of(entry);
    }
    std::vector<Bytes> all;
    all.reserve(sorted.size());
    for (auto& [path, bytes] : sorted) all.push_back(std::move(bytes));
    return all;
  };
}

Seeds texts(const std::vector<std::string>& texts) {
  return [=] {
    std::vector<Bytes> all;
    all.reserve(texts.size());
    for (const std::string& text : texts) all.push_back(to_bytes(text));
    return all;
  };
}

Seeds both(Seeds first, Seeds second) {
  return [first = std::move(first), second = std::move(second)] {
    std::vector<Bytes> all = first();
    for (Bytes& seed : second()) all.push_back(std::move(seed));
    return all;
  };
}

Bytes contents_of(const fs::path& path) {
  Bytes bytes(fs::file_size(path));
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  return bytes;
}

Bytes to_bytes(std::string_view text) {
  const auto bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

std::string to_text(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

const fs::path& scratch() {
  static const struct Folder {
    fs::path path = fs::temp_directory_path() / ("widelane-fuzz-" + std::to_string(getpid()));
    Folder() { fs::create_directory(path); }
    ~Folder() {
      std::error_code ignored;
      fs::remove_all(path, ignored);
    }
  } folder;
  return folder.path;
}

fs::path written(const Bytes& bytes, const fs::path& name) {
  fs::path path = scratch() / name;
  if (name.has_parent_path()) fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  return path;
}

}  // namespace widelane::fuzzing
