// What every question shares: reading its options, and showing each input with its origin.
#pragma once

#include <optional>
#include <string>

#include "core/json.hpp"
#include "core/units.hpp"
#include "format/errors.hpp"
#include "plan/machine.hpp"
#include "plan/model.hpp"
#include "widelane/plan.hpp"

namespace widelane::planning {

struct Option {
  const char* name;
  const char* value;
  const char* help;
};

struct Topic {
  const char* name;
  const char* summary;
  std::vector<const char*> examples;
  std::vector<Option> options;
  Answer (*answer)(class Question& question);
};

/// "fetch", "batch", "offload" and "split".
const std::vector<Topic>& topics();
/// `own`, together with the options that describe the model and the machine.
std::vector<Option> with_common_options(const std::vector<Option>& own);

/// The options of one planning question. A wrong option throws a files::UsageError that names it.
class Question {
 public:
  Question(const PlanOptions& options, const std::vector<Option>& known);

  [[nodiscard]] bool has(const std::string& name) const { return options_.contains(name); }
  [[nodiscard]] const std::string& text(const std::string& name) const;

  template <class Parse>
  auto parsed(const std::string& name, Parse parse) const {
    const std::string& given = text(name);
    try {
      return parse(given);
    } catch (const FormatError&) {
      throw;
    } catch (const Error& error) {
      refuse(name, error.what());
    }
  }

  // These read options, and also record each value as an input to show in the answer.
  double count(const std::string& name, std::optional<double> absent, double most);
  /// A time, or infinity if the option is absent.
  double seconds(const std::string& name);
  Model model();
  /// `default_gpus` applies unless the options say how many cards there are.
  Machine machine(int default_gpus = 1);
  /// --link, or else `otherwise`.
  Link link(const Machine& machine, const std::optional<Link>& otherwise);
  /// Gives the link the latency of --link-latency, if there is one.
  void settle(Link& link);
  CodecCost codec(const Codec& codec, DType dtype, const Machine& machine);
  /// --codec, or else raw.
  CodecCost codec(DType dtype, const Machine& machine);

  /// Whether --machine or --gpu says how many cards there are, and not only their kind.
  [[nodiscard]] bool names_all_cards() const;
  [[nodiscard]] Link given_link(const Machine& machine) const;

  void note(const std::string& name, const Json& value, const std::string& shown,
            const std::string& origin);
  void note(const std::string& name, const Link& link);
  [[noreturn]] static void refuse(const std::string& name, const std::string& why);

  /// Builds the answer: the recorded inputs, followed by `fields` and `text`.
  [[nodiscard]] Answer answer(Json::Members fields, const std::string& text) const;

 private:
  const PlanOptions& options_;
  Json::Members inputs_;
  Table shown_{{"Input", "Value", "From"}};
};

/// Empty if `needed` bytes fit in `count` such processors, or else a sentence that gives the
/// excess.
std::string shortfall(double needed, const Processor& processor, double count);

inline constexpr double kMostTokens = 1 << 30;
inline constexpr double kMostBatch = 1 << 20;

Answer answer_fetch(Question& question);
Answer answer_batch(Question& question);
Answer answer_offload(Question& question);
Answer answer_split(Question& question);

}  // namespace widelane::planning
