// Lines and points on two axes, as SVG.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace widelane::planning {

struct Chart {
  struct Series {
    std::string name;
    /// Points that a logarithmic axis cannot show are left out.
    std::vector<std::pair<double, double>> points;
    bool is_line = true;
  };

  std::string title;
  std::string x_label;
  std::string y_label;
  /// The x axis is always logarithmic. A linear y axis starts at 0.
  bool y_is_logarithmic = true;
  std::vector<Series> series{};
};

/// Draws the charts as one SVG picture, one below the other.
std::string draw(const std::vector<Chart>& charts);

}  // namespace widelane::planning
