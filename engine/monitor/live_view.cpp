#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/ranges.h>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/monitor/live_view.hpp>

namespace troupe {
namespace {

using Style = Terminal::Style;

constexpr std::int64_t width = 24;
constexpr double recent_seconds = 30;

std::string repeated(std::string_view text, std::int64_t count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

}  // namespace

std::string_view label_of(std::string_view figure) {
  if (figure == "reward_mean") return "reward";
  return figure == "teacher_kl" ? "KL" : figure;
}

LiveView::LiveView(std::int64_t first_step, double first_elapsed, std::int64_t last_step, bool unicode,
                   std::string figure)
    : first_step_(first_step),
      last_step_(last_step),
      step_(first_step),
      first_elapsed_(first_elapsed),
      unicode_(unicode),
      figure_(std::move(figure)),
      columns_(std::clamp<std::int64_t>(last_step, 1, width)) {}

void LiveView::step(const Json& metrics) {
  const double step = number_in(metrics, "step"), figure = number_in(metrics, figure_);
  if (!(step >= 1 && step <= static_cast<double>(last_step_))) return;
  metrics_ = metrics;
  step_ = std::llround(step);
  if (step_ > first_step_) {
    const double pace =
        (number_in(metrics, "elapsed_seconds") - first_elapsed_) / static_cast<double>(step_ - first_step_);
    expected_end_ = first_elapsed_ + pace * static_cast<double>(last_step_ - first_step_);
  }
  if (std::isnan(figure)) return;
  auto& [sum, count] = columns_.at((step_ - 1) * std::ssize(columns_) / last_step_);
  sum += figure;
  ++count;
}

std::string LiveView::times(double elapsed) const {
  return fmt::format("{} gone{}", clock_text(elapsed),
                     expected_end_ > 0 ? fmt::format(", {} left", clock_text(expected_end_ - elapsed)) : "");
}

std::string LiveView::sparkline() const {
  constexpr std::array blocks{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"}, letters{"_", ".", "-", "~", "=", "+", "*", "#"};
  std::vector<double> means;
  for (const auto& [sum, count] : columns_) {
    if (count > 0) means.push_back(sum / count);
  }
  std::string line;
  for (const double mean : means) {
    const auto [low, high] = std::ranges::minmax(means);
    const double level = std::fmin(7, std::fmax(0, 8 * (mean - low) / (high - low)));
    line += (unicode_ ? blocks : letters).at(static_cast<std::size_t>(level));
  }
  return line + repeated(" ", width - std::ssize(means));
}

std::vector<Terminal::Row> LiveView::rows(const Status& status, const BusySeconds& busy) {
  const Reading now{status.elapsed_seconds, static_cast<double>(status.tokens_sampled), busy};
  readings_.push_back(now);
  const double window = std::fmax(recent_seconds, number_in(metrics_, "step_seconds"));
  while (readings_.size() > 1 && (readings_.front().elapsed < now.elapsed - window || now.elapsed <= first_elapsed_)) {
    readings_.pop_front();
  }
  const Reading& then = readings_.front();
  const double seconds = std::max(1e-3, now.elapsed - then.elapsed);
  const BusySeconds spent = busy - then.busy;
  const auto percent = [&](double part) { return 100 * std::min(1.0, part / seconds); };
  std::vector<std::string> shares;
  shares.reserve(spent.roles.size());
  for (const auto& [role, part] : spent.roles) shares.push_back(fmt::format("{} {:.0f}%", role, percent(part)));
  // Without a sampler, it is the trainer's rate in the last step.
  const double rate = figure_ != "loss" || metrics_.is_null()
                          ? (now.tokens - then.tokens) / seconds
                          : (number_in(metrics_, "prompt_tokens") + number_in(metrics_, "completion_tokens")) /
                                number_in(metrics_, "step_seconds");
  const std::int64_t filled = last_step_ > 0 ? width * step_ / last_step_ : 0;
  return {{{"step    ", Style::faint},
           {fmt::format("{:<12}", fmt::format("{}/{}", step_, last_step_)), Style::bold},
           {repeated(unicode_ ? "━" : "=", filled), Style::accent},
           {repeated(unicode_ ? "─" : "-", width - filled), Style::faint},
           {fmt::format("  {}  {}", times(now.elapsed), status.activity)}},
          {{fmt::format("{:<8}", label_of(figure_)), Style::faint},
           {fmt::format("{:<12}", figure_text(number_in(metrics_, figure_))), Style::bold},
           {sparkline(), Style::accent},
           {fmt::format("  {:.0f} tokens/s, staleness {}", rate, figure_text(number_in(metrics_, "staleness_mean")))}},
          {{"busy    ", Style::faint}, {fmt::format("{}", fmt::join(shares, ", "))}}};
}

}  // namespace troupe
