#pragma once

#include <string>
#include <vector>

#include <troupe/io/files.hpp>

namespace troupe {

inline constexpr const char* report_name = "report.html";

/// Returns one page on these runs, with no script and nothing to fetch. Throws InputError unless each is a run folder.
std::string report_page(const std::vector<fs::path>& run_folders);

/// Whether this file is such a page, which may then be replaced.
bool is_report(const fs::path& path);

}  // namespace troupe
