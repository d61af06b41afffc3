#pragma once

#include <deque>
#include <vector>

#include <troupe/engine/monitor/timeline.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {

/// Returns what a figure of the logs is called on a terminal.
std::string_view label_of(std::string_view figure);

/// The rows that change on a terminal.
class LiveView {
 public:
  /// Shows a run from `first_step`, reached at `first_elapsed`, to `last_step`. It follows that `figure` of the
  /// metrics.
  LiveView(std::int64_t first_step, double first_elapsed, std::int64_t last_step, bool unicode,
           std::string figure = "reward_mean");

  /// Takes a line of metrics.jsonl, which may be from before a resume.
  void step(const Json& metrics);
  /// Returns the rows to show. Rates are over the last half minute or the last step, whichever is longer.
  std::vector<Terminal::Row> rows(const Status& status, const BusySeconds& busy);
  /// Returns a text such as "0:31 gone, 1:12 left".
  std::string times(double elapsed) const;

 private:
  struct Reading {
    double elapsed, tokens;
    BusySeconds busy;
  };

  std::string sparkline() const;

  std::int64_t first_step_, last_step_, step_;
  double first_elapsed_, expected_end_ = 0;
  bool unicode_;
  std::string figure_;
  Json metrics_;
  /// Each column of the sparkline has the sum and the count of its steps' figures.
  std::vector<std::pair<double, double>> columns_;
  std::deque<Reading> readings_;
};

}  // namespace troupe
