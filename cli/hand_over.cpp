#include "hand_over.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <vector>

#include "core/descriptor.hpp"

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
        f"widelane: {sys.argv[4]} needs {sys.argv[2]}, and {sys.executable} says: {error}. "
        f"Install '{sys.argv[3]}', or set WIDELANE_PYTHON"
    )
sys.exit(module.main(*sys.argv[4:]))
)";

// It prints the description, or else an error's message, and exits with 1. Whatever a library
// prints goes to standard error.
constexpr const char* kDescribingScript = R"(
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:] = filter(None, sys.path)
reply = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
os.dup2(2, 1)
status = 1
try:
    from widelane.plan._describing import describe
    text, status = describe(sys.argv[1]), 0
except ImportError as error:
    text = f"{sys.argv[2]}. {sys.executable} says: {error}. {sys.argv[3]}"
except Exception as error:
    text = str(error)
reply.write(text)
reply.close()
os._exit(status)
)";

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

std::string read_all(const Descriptor& pipe) {
  std::string text;
  std::array<char, 1 << 16> block{};
  while (true) {
    const ssize_t count = read(pipe.get(), block.data(), block.size());
    if (count == 0 || (count < 0 && errno != EINTR)) return text;
    if (count > 0) text.append(block.data(), static_cast<std::size_t>(count));
  }
}

std::string find_python() {
  if (const char* named = std::getenv("WIDELANE_PYTHON"); named != nullptr && *named != 0) {
    return named;
  }
  std::error_code unknown;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", unknown).replace_filename("python3");
  return !unknown && access(beside.c_str(), X_OK) == 0 ? beside.string() : "python3";
}

/// Has Python fetch or measure a model that the planner has declined for the reason `why`.
std::string describe_in_python(const std::string& model, const std::string& why) {
  const std::string advice =
      "To read other families, and names on the hub, install 'widelane[transformers]', or set "
      "WIDELANE_PYTHON";
  std::vector<std::string> words{find_python(), "-c", kDescribingScript, model, why, advice};
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) files::fail_io("make a pipe to", words[0]);
  const Descriptor reading(ends[0]);
  pid_t child = 0;
  {
    const Descriptor writing(ends[1]);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, writing.get(), STDOUT_FILENO);
    const int failure = posix_spawnp(&child, words[0].c_str(), &actions, nullptr,
                                     pointers_to(words).data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (failure != 0) {
      throw Error(why + ". Cannot run " + words[0] + ": " + std::strerror(failure) + ". " + advice);
    }
  }
  std::string reply = read_all(reading);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (reply.empty()) throw Error(why + ". " + words[0] + " ended without an answer. " + advice);
  if (status != 0) throw Error(reply);
  return reply;
}

}  // namespace

void hand_over(const std::string& module, const std::string& command, const Arguments& arguments,
               const PythonPackages& needed) {
  std::vector<std::string> words{find_python(),      "-c",   kScript, module, needed.names,
                                 needed.requirement, command};
  for (const auto& [name, value] : arguments.given)
    words.emplace_back(name).append("=").append(value);
  execvp(words[0].c_str(), pointers_to(words).data());
  files::fail_io("run", words[0]);
}

Answer with_any_model(PlanOptions options, const std::function<Answer(const PlanOptions&)>& ask) {
  try {
    return ask(options);
  } catch (const UnknownModel& declined) {
    options["description"] = describe_in_python(options.at("model"), declined.what());
  }
  return ask(options);
}

}  // namespace widelane::cli
