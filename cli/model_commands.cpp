// The calibrate and evaluate commands. Their arguments are checked here, before Python starts,
// because importing torch takes seconds.
#include <climits>

#include "command.hpp"
#include "hand_over.hpp"
#include "outputs.hpp"
#include "widelane/codec.hpp"
#include "widelane/collectives.hpp"

namespace widelane::cli {
namespace {

std::vector<Parameter> with_model(const char* text_help, const std::vector<Parameter>& own) {
  std::vector<Parameter> all{{.name = "--model",
                              .help = "A model's name on the Hugging Face Hub, or its folder",
                              .value = "NAME_OR_DIR",
                              .required = true},
                             {.name = "--text", .help = text_help, .value = "FILE", .many = true}};
  all.insert(all.end(), own.begin(), own.end());
  all.push_back({"--device-map", "auto, cpu or cuda:N (default: the GPUs, if any)", "PLACE"});
  all.push_back({"--dtype", "What the model computes in (default: float32 on the CPU)", "TYPE"});
  return all;
}

struct Range {
  const char* name;
  int lowest;
  int highest;
};

[[noreturn]] void check_and_hand_over(const std::string& command, Arguments arguments,
                                      std::initializer_list<Range> ranges) {
  for (const Range& range : ranges)
    (void)arguments.integer(range.name, range.lowest, range.highest);
  if (const auto given = arguments.given.find("--dtype"); given != arguments.given.end()) {
    const DType dtype = as_usage([&] { return parse_dtype(given->second); });
    if (!takes_every_lossy_codec(dtype)) {
      throw UsageError("--dtype takes bfloat16, float16 or float32");
    }
    given->second = name_of(dtype);
  }
  hand_over("widelane.transformers._commands", command, arguments);
}

}  // namespace

Command calibrate_command() {
  return {
      .name = "calibrate",
      .summary = "Make the profile with which calibrated:BITS codes a model's KV caches",
      .examples = {"widelane calibrate --model HuggingFaceTB/SmolLM2-135M-Instruct "
                   "--out smollm2.profile"},
      .parameters = with_model(
          "UTF-8 texts to add to the one that the model writes itself",
          {{.name = "--out", .help = "The profile to write", .value = "PROFILE", .required = true},
           {"--only-text", "Calibrate on --text alone, and have the model write none"},
           {"--tokens", "Tokens that the model writes, and that --text adds (default: 46,080)",
            "N"},
           {"--tp", "Tensor-parallel ranks that groups must not span (default: 1)", "N"},
           {"--pp", "Pipeline stages that groups must not span (default: 1)", "N"},
           {"--force", "Replace PROFILE, though what was coded with it needs it"}}),
      .run = [](const Arguments& arguments) {
        check_profile(arguments.text("--out"), arguments.text("--model"));
        if (arguments.given.contains("--only-text") && !arguments.given.contains("--text")) {
          throw UsageError("--only-text needs --text");
        }
        check_and_hand_over("calibrate", arguments,
                            {{"--tokens", 256, INT_MAX}, {"--tp", 1, 4096}, {"--pp", 1, 4096}});
      }};
}

Command evaluate_command() {
  return {
      .name = "evaluate",
      .summary = "Measure what codecs do to a model's predictions, beside fp8 and int4",
      .examples = {"widelane evaluate --model HuggingFaceTB/SmolLM2-135M-Instruct "
                   "--codec fixed:4 calibrated:1.5 --profile smollm2.profile --plot damage.svg",
                   "widelane evaluate --model openai-community/gpt2 --text a.txt b.py --codec "
                   "fixed:4 --split 6",
                   "widelane evaluate --model HuggingFaceTB/SmolLM2-360M-Instruct --text other.txt "
                   "--codec fixed:8 fixed:6 --tp 2"},
      .parameters = with_model(
          "UTF-8 texts, each judged on its own (default: six kinds that come with Widelane)",
          {{.name = "--codec",
            .help = "The codecs to try",
            .value = "SPEC",
            .required = true,
            .many = true},
           {"--profile", "The model's profile, for calibrated:BITS and video:QP", "PROFILE"},
           {"--split", "Code the hidden state that enters this layer or module, not the KV cache",
            "LAYER"},
           {"--tp", "Code the sums of N tensor-parallel ranks, 2 to 8, not the KV cache", "N"},
           {"--weights", "Code the model's matrices as offload_weights does, not the KV cache"},
           {"--windows", "Windows of each text (default: 16, or 4 with several texts)", "N"},
           {"--prefix", "Tokens that are coded in each (default: 768)", "N"},
           {"--tail", "Tokens that are judged after them (default: 128)", "N"},
           {"--facts", "Facts to plant in each text (default: 200, or 50 with several)", "N"},
           {"--plot", "Draw damage against bits: an .svg, .png or .pdf file", "FILE"}}),
      .run = [](const Arguments& arguments) {
        refuse_link(arguments.text("--plot"));
        check_and_hand_over("evaluate", arguments,
                            {{"--tp", 2, kMaxRanks},
                             {"--windows", 1, 1 << 20},
                             {"--prefix", 1, 1 << 24},
                             {"--tail", 2, 1 << 24},
                             {"--facts", 0, 1 << 20}});
      }};
}

}  // namespace widelane::cli
