#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include <fmt/ranges.h>

#include <troupe/engine/report/charts.hpp>
#include <troupe/io/arithmetic.hpp>

namespace troupe {
namespace {

// These are the plot's edges within the picture, which is 340 by 180.
constexpr double left = 44, right = 328, top = 8, bottom = 158;
constexpr std::size_t max_points = 150, max_dots = 12, colours = 6;

/// An axis runs from one round number to another.
class Axis {
 public:
  Axis(double low, double high, double from, double to, bool whole = false) : from_(from), to_(to) {
    if (!(high - low > 1e-9 * std::abs(high))) high = low + std::max(1.0, std::abs(low));
    const double rough = (high - low) / 4, unit = std::pow(10, std::floor(std::log10(rough)));
    step_ = unit * (rough > 5 * unit ? 10 : rough > 2 * unit ? 5 : rough > unit ? 2 : 1);
    if (whole) step_ = std::max(1.0, step_);
    low_ = std::floor(low / step_) * step_;
    high_ = std::ceil(high / step_) * step_;
  }

  double place(double value) const { return from_ + (value - low_) / (high_ - low_) * (to_ - from_); }

  std::vector<double> ticks() const {
    std::vector<double> all;
    for (int i = 0; i < 8 && low_ + (i - 0.5) * step_ < high_; ++i)
      all.push_back(std::round(low_ / step_ + i) * step_ + 0.0);
    return all;
  }

 private:
  double from_, to_, step_, low_, high_;
};

Html x_label(double x, double value) {
  return html(R"(<text x="{:.1f}" y="174" text-anchor="middle">{:.6g}</text>)", x, value);
}

Html figure(std::string_view title, const Axis& y, const Html& content) {
  Html grid;
  for (const double tick : y.ticks()) {
    grid += html(R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{:.5g}</text>)",
                 left, y.place(tick), right, left - 5, y.place(tick) + 4, tick);
  }
  return html(R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 340 180" role="img" aria-label="{0}">{1}{2})"
              "</svg></figure>\n",
              title, grid, content);
}

/// Returns the means of neighbouring points, where there are too many to see.
Curve thinned(const Curve& curve) {
  const std::size_t each = divide_up(curve.size(), max_points);
  Curve points;
  for (std::size_t first = 0; first < curve.size(); first += each) {
    const auto part = std::span(curve).subspan(first, std::min(each, curve.size() - first));
    auto& [x, y] = points.emplace_back();
    for (const auto& [step, value] : part) {
      x += step / static_cast<double>(part.size());
      y += value / static_cast<double>(part.size());
    }
  }
  return points;
}

/// Tracks are named "ROLE RANK", and may go on after that.
bool is_among_first(const std::string& track) {
  constexpr long shown_ranks = 3;
  return std::strtol(track.c_str() + track.find(' ') + 1, nullptr, 10) < shown_ranks;
}

}  // namespace

std::string colour_of(std::size_t run) { return fmt::format("c{}", run % colours); }

Html line_chart(std::span<const History> runs, const std::string& key, std::string_view title) {
  std::vector<Curve> curves;
  double last = 0, low = HUGE_VAL, high = -HUGE_VAL;
  for (const History& run : runs) {
    for (const auto& [step, value] : curves.emplace_back(thinned(run.curve(key)))) {
      last = std::max(last, step);
      low = std::min(low, value);
      high = std::max(high, value);
    }
  }
  if (low > high) return {};
  const Axis x(0, last, left, right, /*whole=*/true), y(std::min(low, 0.0), high, bottom, top);
  Html content;
  for (const double tick : x.ticks()) content += x_label(x.place(tick), tick);
  for (std::size_t i = 0; i < curves.size(); ++i) {
    Html points, dots;
    for (const auto& [step, value] : curves[i]) {
      points += html("{:.1f},{:.1f} ", x.place(step), y.place(value));
      if (curves[i].size() > max_dots) continue;
      dots += html(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>step {:g}: {:.4g}</title></circle>)", x.place(step),
                   y.place(value), step, value);
    }
    content += html(R"(<g class="{}"><title>{}</title><polyline points="{}"/>{}</g>)", colour_of(i), runs[i].name,
                    points, dots);
  }
  return figure(title, y, content);
}

Html staleness_chart(std::span<const History> runs) {
  std::size_t bins = 0;
  for (const History& run : runs) bins = std::max(bins, run.tokens_by_staleness.size());
  if (bins == 0) return {};
  const Axis y(0, 100, bottom, top);
  const double slot = (right - left) / static_cast<double>(bins), width = 0.8 * slot / static_cast<double>(runs.size());
  const auto start = [&](std::size_t bin) { return left + slot * static_cast<double>(bin); };
  Html content;
  for (std::size_t bin = 0; bin < bins; bin += (bins + 9) / 10)
    content += x_label(start(bin) + slot / 2, static_cast<double>(bin));
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const std::vector<double>& counts = runs[i].tokens_by_staleness;
    const double all = std::max(1.0, std::reduce(counts.begin(), counts.end()));
    for (std::size_t bin = 0; bin < counts.size(); ++bin) {
      const double share = 100 * counts[bin] / all;
      content += html(
          R"(<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"><title>{}: {:.1f}%</title></rect>)",
          colour_of(i), start(bin) + 0.1 * slot + width * static_cast<double>(i), y.place(share), width,
          bottom - y.place(share), runs[i].name, share);
    }
  }
  return figure("Tokens by staleness, %", y, content);
}

Html timeline_chart(const History& run) {
  if (run.steps.empty()) return {};
  const double begin = run.steps.front().begin, end = run.steps.back().end;
  const auto place = [&](double time) {
    return 100 * (std::clamp(time, begin, std::max(begin, end)) - begin) / std::max(1e-6, end - begin);
  };
  const auto box = [&](const Span& span, std::string_view kind, std::string_view text) {
    return html(R"(<i class="{}" style="left:{:.2f}%;width:{:.2f}%" title="{}: {:.3g} s">{}</i>)", kind,
                place(span.begin), place(span.end) - place(span.begin), span.name, span.end - span.begin, text);
  };
  const std::map<std::string, std::size_t> colour{{"train", 0},   {"sample", 2},  {"score", 1}, {"receive", 4},
                                                  {"publish", 4}, {"offload", 3}, {"onload", 3}};
  std::map<std::string, Html> rows;
  std::map<std::size_t, std::set<std::string>> names;
  for (const Span& span : run.spans) {
    if (!is_among_first(span.track)) continue;
    const std::size_t index = colour.contains(span.name) ? colour.at(span.name) : colours - 1;
    names[index].insert(span.name);
    rows[span.track] += box(span, colour_of(index), "");
  }
  Html steps, legend;
  for (const Span& step : run.steps) steps += box(step, "step", step.name.substr(step.name.find(' ') + 1));
  Html content = html("<span>step</span><div>{}</div>\n", steps);
  for (const auto& [track, boxes] : rows) content += html("<span>{}</span><div>{}</div>\n", track, boxes);
  for (const auto& [index, own] : names) {
    legend +=
        html(R"(<span><b class="key {}"></b>{}</span> )", colour_of(index), fmt::format("{}", fmt::join(own, ", ")));
  }
  return html(
      R"(<div class="timeline">{}</div><p class="note legend">{} {:.3g} s in all. trace.json has the whole run.</p>)",
      content, legend, end - begin);
}

}  // namespace troupe
