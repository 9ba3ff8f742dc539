// The encoder's check of its own loss. It adds up what was measured of each token, and decides
// whether the frame must be coded again, and which tokens go round the profile.
#pragma once

#include <vector>

#include "codec/calibrated/outliers.hpp"

namespace widelane::calibrated {

class Audit {
 public:
  /// The binding must outlive it.
  explicit Audit(const Binding& binding);

  /// Reads the reports of a section of the binding's group `group`, once it has been encoded.
  void add(u32 group, const Section& section);

  /// After all sections. If the text lost more than the calibration's would, it changes the draft
  /// so that it will not, and returns true. The frame must then be encoded again, with a new Audit.
  [[nodiscard]] bool revise(Binding& binding, Draft& draft) const;
  /// After all sections.
  [[nodiscard]] Outliers outliers(const Draft& draft, std::span<const u8> non_finite) const;

 private:
  /// Sums of TokenReport's fields, over the tokens of a group that were coded.
  struct GroupSums {
    double tokens = 0;
    double energy = 0;
    double dropped = 0;
  };

  const Binding* binding_;
  std::vector<GroupSums> groups_;
  /// For each group, TokenReport::dropped for the calibration's average token.
  std::vector<float> usual_dropped_;
  /// For each token, the weighted energy that was dropped in all groups. Infinite if any group
  /// could not code it.
  std::vector<float> losses_;
  /// A token that loses more than this is an outlier.
  float most_loss_ = 0;
};

}  // namespace widelane::calibrated
