#pragma once

#include <string>

namespace troupe {

/// Returns the table of keys in docs/run-file.md.
std::string key_table();

/// Returns the text of docs/run-file.schema.json, with which editors check and complete a run file.
std::string run_file_schema();

}  // namespace troupe
