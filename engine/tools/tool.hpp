#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace troupe {

/// Takes the model's arguments, as a JSON object, and gives the output. The model is shown what it throws.
using ToolFunction = std::function<std::string(std::string_view arguments)>;

/// A tool with an instance for each episode. One thread at a time uses it.
class Tool {
 public:
  virtual ~Tool() = default;

  /// It is called as a ToolFunction is.
  virtual std::string call(std::string_view arguments) = 0;
  /// Returns the reward when the episode ends. An exception stops the run.
  virtual double reward() { return 0; }
};

/// Takes the row, as a JSON object. An exception stops the run.
using ToolFactory = std::function<std::unique_ptr<Tool>(std::string_view row)>;

/// A tool in C++, which has either a function or a factory.
struct OwnTool {
  /// It is JSON in OpenAI's form.
  std::string schema;
  ToolFunction function;
  ToolFactory factory;
};

}  // namespace troupe
