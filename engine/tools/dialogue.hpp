#pragma once

#include <span>
#include <vector>

#include <troupe/engine/tools/tool_calls.hpp>
#include <troupe/engine/trajectory/group.hpp>
#include <troupe/engine/trajectory/turn.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

struct RunConfig;

/// How one model talks to tools. An episode is never rendered again, since a template may drop or respell what the
/// model has said. Instead, the template shows what stands between a made-up call and the next turn.
class Dialogue {
 public:
  /// Throws InputError if the model's template cannot show a tool's output.
  Dialogue(const Model& model, const Json& schemas, const RunConfig& config);

  CallFormat format() const { return format_; }
  /// Whether the template tells the model of the tools.
  bool shows_tools() const { return shows_tools_; }

  ParsedTurn parse(const Turn& turn) const;
  /// The tokens from the end of `turn` up to where the model goes on. `outputs` are messages of the role "tool". Their
  /// text never becomes a special token.
  std::vector<std::int32_t> reply(const Turn& turn, Json outputs) const;

 private:
  std::string render(const Json& outputs, const Json& row = Json::object()) const;
  /// From the token that ends the made-up call.
  std::string_view after_call(std::string_view rendered) const;

  Tokenizer tokenizer_;
  std::vector<std::int32_t> end_tokens_;
  ChatTemplate template_;
  Json schemas_, opening_;
  CallFormat format_ = CallFormat::hermes;
  bool shows_tools_ = false;
};

}  // namespace troupe
