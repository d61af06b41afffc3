#pragma once

#include <ctime>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/formats/json.hpp>

namespace troupe::jinja {

struct Statement;

/// A Jinja template with the settings and functions that transformers gives it. Threads may share one.
class Template {
 public:
  /// Throws InputError with the line in `source` for syntax that is wrong or not supported.
  Template(std::string_view text, std::string source);

  /// Renders the template. `variables` is an object, and `now` is what `strftime_now` shows. Throws InputError with the
  /// line.
  std::string render(const Json& variables, const std::tm& now) const;

 private:
  std::string source_;
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace troupe::jinja
