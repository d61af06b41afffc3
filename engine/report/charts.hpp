#pragma once

#include <span>

#include <troupe/engine/report/history.hpp>
#include <troupe/engine/report/html.hpp>

/// These functions draw the report's pictures as inline SVG. Each is empty where there is nothing to show.
namespace troupe {

/// Returns the CSS class that gives an element the colour of that run.
std::string colour_of(std::size_t run);

/// Draws a chart with a line for each run.
Html line_chart(std::span<const History> runs, const std::string& key, std::string_view title);

Html staleness_chart(std::span<const History> runs);

/// Draws a timeline with a row for each of the first few actors of each role.
Html timeline_chart(const History& run);

}  // namespace troupe
