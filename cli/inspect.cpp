#include <iostream>

#include "command.hpp"
#include "files/packing.hpp"
#include "report.hpp"
#include "terminal.hpp"
#include "widelane/video.hpp"

namespace widelane::cli {
namespace {

void run(const Arguments& arguments) {
  apply_threads(arguments);
  const std::string path = arguments.text("FILE");
  const bool verify = arguments.has("--verify");
  const files::Report report = files::inspect(path, verify, ProgressLine("reading").callback());

  if (arguments.has("--json")) return print_json(std::cout, report, {.verified = verify});
  const std::size_t tensors = tensor_count(report);
  if (tensors > 0) print_table(std::cout, report);
  std::cout << printable(path) << ": " << report.kind;
  if (report.kind == "pack") std::cout << " of " << report.container;
  std::cout << ", " << count_of(tensors, "tensor") << ", " << sizes_of(report)
            << (verify ? ", verified\n" : "\n");
  if (report.video_encoder.empty()) return;
  std::cout << "video: encoded by " << report.video_encoder;
  if (verify) std::cout << ", decoded by " << video_decoder_of(Device::cpu()).name;
  std::cout << '\n';
}

}  // namespace

Command inspect_command() {
  return {.name = "inspect",
          .summary = "List the tensors in a pack, a frame or a tensor file",
          .examples = {"widelane inspect kv.wl", "widelane inspect model.wl --verify --json"},
          .parameters = {{"FILE", "A pack, a frame, or anything that pack takes"},
                         {"--verify", "Decode everything and check every checksum"},
                         threads_parameter()},
          .run = run};
}

}  // namespace widelane::cli
