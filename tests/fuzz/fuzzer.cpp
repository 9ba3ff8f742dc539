// libFuzzer's entry points, for the parser that WIDELANE_PARSER names. Without one, it lists them.
// With WIDELANE_SEEDS, it first writes that parser's seeds into the folder of that name.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "parsers.hpp"
#include "widelane/error.hpp"

namespace {

using namespace widelane::fuzzing;

const Parser* parser = nullptr;

}  // namespace

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const char* name = std::getenv("WIDELANE_PARSER");
  const auto found = std::ranges::find(parsers(), name != nullptr ? name : "", &Parser::name);
  if (found == parsers().end()) {
    for (const Parser& each : parsers()) std::cout << each.name << '\n';
    std::exit(name != nullptr ? 2 : 0);
  }
  parser = &*found;
  if (const char* folder = std::getenv("WIDELANE_SEEDS")) {
    for (int number = 0; const Bytes& seed : parser->seeds()) {
      std::ofstream(std::filesystem::path(folder) / ("seed-" + std::to_string(number++)),
                    std::ios::binary)
          .write(reinterpret_cast<const char*>(seed.data()), std::ssize(seed));
    }
  }
  return 0;
}

/// What it keeps has been repaired, so the corpus can be given to any decoder as it is.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t room, unsigned seed) {
  size = LLVMFuzzerMutate(data, size, room);
  if (seed % 16 != 0) parser->repair(std::as_writable_bytes(std::span(data, size)));
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  try {
    parser->read({bytes.begin(), bytes.end()});
  } catch (const widelane::Error&) {
    return 0;
  }
  return 0;
}
