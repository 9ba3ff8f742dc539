#include "plan/chart.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <sstream>

#include "core/units.hpp"

namespace widelane::planning {
namespace {

constexpr int kWidth = 760;
constexpr int kHeight = 380;
constexpr int kLeft = 76;
constexpr int kRight = 560;
constexpr int kTop = 40;
constexpr int kBottom = 328;
constexpr std::array kColours{"#222222", "#2b7bba", "#c8553d", "#2e8b57", "#8e5bb5", "#b8860b"};

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char letter : text) {
    const bool is_plain = letter >= ' ' && letter <= '~';
    const bool is_markup = letter == '<' || letter == '>' || letter == '&';
    safe +=
        is_markup ? "&#" + std::to_string(letter) + ";" : std::string(1, is_plain ? letter : '?');
  }
  return safe;
}

class Axis {
 public:
  explicit Axis(bool is_logarithmic) : is_logarithmic_(is_logarithmic) {}

  [[nodiscard]] bool takes(double value) const { return std::isfinite(scaled(value)); }
  void include(double value) {
    low_ = std::min(low_, is_logarithmic_ ? scaled(value) : 0);
    high_ = std::max(high_, scaled(value));
  }

  /// Chooses round ticks, and widens the axis to end on them.
  std::vector<double> ticks() {
    if (low_ > high_) low_ = high_ = 0;
    const double span = high_ > low_ ? high_ - low_ : 1;
    double step = is_logarithmic_ ? 1 : std::pow(10, std::floor(std::log10(span)) - 1);
    for (int i = 0; span / step > 8; ++i) step *= i % 3 == 1 && !is_logarithmic_ ? 2.5 : 2;
    low_ = std::floor(low_ / step) * step;
    const int count = std::max(static_cast<int>(std::ceil((high_ - low_) / step)), 1);
    high_ = low_ + count * step;
    std::vector<double> all;
    for (int i = 0; i <= count; ++i) {
      all.push_back(is_logarithmic_ ? std::pow(10, low_ + i * step) : low_ + i * step);
    }
    return all;
  }

  [[nodiscard]] double place(double value, int from, int to) const {
    return from + (to - from) * (scaled(value) - low_) / (high_ - low_);
  }

 private:
  [[nodiscard]] double scaled(double value) const {
    return is_logarithmic_ ? std::log10(value) : value;
  }

  bool is_logarithmic_;
  double low_ = std::numeric_limits<double>::infinity();
  double high_ = -std::numeric_limits<double>::infinity();
};

void draw(std::ostream& out, Chart chart) {
  const auto text = [&](double x, double y, const std::string& words, const std::string& style) {
    out << "<text x='" << x << "' y='" << y << "' " << style << ">" << escaped(words)
        << "</text>\n";
  };
  Axis across(true);
  Axis up(chart.y_is_logarithmic);
  for (Chart::Series& series : chart.series) {
    std::erase_if(series.points, [&](auto point) {
      return !across.takes(point.first) || !up.takes(point.second);
    });
    for (const auto& [x, y] : series.points) {
      across.include(x);
      up.include(y);
    }
  }
  for (const double tick : across.ticks()) {
    const double x = across.place(tick, kLeft, kRight);
    out << "<path stroke='#ddd' d='M" << x << " " << kTop << "V" << kBottom << "'/>\n";
    text(x, kBottom + 18, format_number(tick), "text-anchor='middle'");
  }
  for (const double tick : up.ticks()) {
    const double y = up.place(tick, kBottom, kTop);
    out << "<path stroke='#ddd' d='M" << kLeft << " " << y << "H" << kRight << "'/>\n";
    text(kLeft - 6, y + 4, format_number(tick), "text-anchor='end'");
  }
  text(kLeft, kTop - 16, chart.title, "font-weight='bold'");
  text((kLeft + kRight) / 2.0, kBottom + 40, chart.x_label, "text-anchor='middle'");
  text(-(kTop + kBottom) / 2.0, 18, chart.y_label, "text-anchor='middle' transform='rotate(-90)'");
  for (std::size_t i = 0; i < chart.series.size(); ++i) {
    const Chart::Series& series = chart.series[i];
    const std::string colour = kColours[i % kColours.size()];
    std::ostringstream path;
    path.imbue(out.getloc());
    for (const auto& [x, y] : series.points) {
      path << (series.is_line && path.tellp() > 0 ? "L" : "M") << across.place(x, kLeft, kRight)
           << " " << up.place(y, kBottom, kTop) << "h0";
    }
    out << "<path fill='none' stroke-linecap='round' stroke-opacity='.8' stroke='" << colour
        << "' stroke-width='" << (series.is_line ? 2 : 8) << "' d='" << path.str() << "'/>\n";
    text(kRight + 16, kTop + 12 + 20.0 * static_cast<double>(i), series.name,
         "fill='" + colour + "'");
  }
}

}  // namespace

std::string draw(const std::vector<Chart>& charts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << "<svg xmlns='http://www.w3.org/2000/svg' font-family='sans-serif' font-size='13' width='"
      << kWidth << "' height='" << kHeight * charts.size() << "'>\n"
      << "<rect width='100%' height='100%' fill='white'/>\n";
  for (std::size_t i = 0; i < charts.size(); ++i) {
    out << "<g transform='translate(0 " << kHeight * i << ")'>\n";
    draw(out, charts[i]);
    out << "</g>\n";
  }
  out << "</svg>\n";
  return out.str();
}

}  // namespace widelane::planning
