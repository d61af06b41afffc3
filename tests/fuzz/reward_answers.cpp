// The input is a completion, a row's answer, and what a reward's process has answered.

#include "support/target.hpp"
#include <troupe/engine/reward/math.hpp>
#include <troupe/engine/reward/protocol.hpp>
#include <troupe/engine/tools/tool_calls.hpp>
#include <troupe/io/calls/call.hpp>

namespace troupe::fuzz {

std::vector<std::string> seeds() {
  return {join({R"(</think> \boxed{x = -1\frac{1}{2} \text{ cm}^2})", "#### 1,234.5e-3/7", "NaN"}),
          join({R"(**Answer:** \[ 2 \times 10^{3} \] dollars. So)", R"(\left(\frac12\right))",
                R"({"score": -Infinity, "a\"": true})"}),
          join({R"(a<tool_call>{"name": "f", "arguments": "{}"}</tool_call>[TOOL_CALLS] [{"name": "g"}])", "", ""}),
          join({R"(<|python_tag|>{"name": "f", "parameters": {"a": [1]}})", "", ""})};
}

void run(std::string_view input) {
  const auto [completion, answer, reply] = split<3>(input);
  const std::string_view given = marked_answer(completion).value_or(completion);
  require(same_answer(given, answer) == same_answer(answer, given), "the order of two answers does not matter");
  for (const CallFormat format : call_formats) {
    const ParsedTurn turn = parse_turn(completion, format);
    require(!turn.calls.empty() || turn.content == completion, "a turn without calls is all content");
  }
  if (const auto json = parse_answer(reply)) score_from(*json);
}

}  // namespace troupe::fuzz
