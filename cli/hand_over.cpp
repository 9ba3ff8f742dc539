#include "hand_over.hpp"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

namespace widelane::cli {
namespace {

// The script drops the current folder from sys.path, because it may be a downloaded model's, with
// untrusted code.
constexpr const char* kScript = R"(
import importlib, sys
sys.path[:] = filter(None, sys.path)
try:
    module = importlib.import_module(sys.argv[1])
except ImportError as error:
    sys.exit(
        f"widelane: {sys.argv[2]} needs Widelane's Python package, torch and transformers, and "
        f"{sys.executable} says: {error}. Install 'widelane[transformers]', or set WIDELANE_PYTHON"
    )
sys.exit(module.main(*sys.argv[2:]))
)";

std::string find_python() {
  if (const char* named = std::getenv("WIDELANE_PYTHON"); named != nullptr && *named != 0) {
    return named;
  }
  std::error_code unknown;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", unknown).replace_filename("python3");
  return !unknown && access(beside.c_str(), X_OK) == 0 ? beside.string() : "python3";
}

}  // namespace

void hand_over(const std::string& module, const std::string& command, const Arguments& arguments) {
  std::vector<std::string> words{find_python(), "-c", kScript, module, command};
  for (const auto& [name, value] : arguments.given)
    words.emplace_back(name).append("=").append(value);
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  execvp(pointers[0], pointers.data());
  files::fail_io("run", words[0]);
}

}  // namespace widelane::cli
