// The input is a file of prompts in JSON, a prompt template and an answer field.

#include "support/target.hpp"
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/sources/read_rows.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::fuzz {

std::vector<std::string> seeds() {
  using namespace std::string_literals;
  return {"\xEF\xBB\xBF{\"prompt\": \"a\", \"answer\": 1.50}\r\n\n{\"prompt\": \"b\", \"answer\": \"-1,234.5e3\"}\n",
          R"({"prompt": [{"role": "user", "content": "\u00e9"}, {"role": "a", "tool_calls": [{}]}], "answer": 7})",
          R"([{"prompt": "[{\"role\": \"a\", \"content\": \"]\"}]", "reward_model": "{\"ground_truth\": 1e2}"},])",
          "\xFF\xFE{\0\"\0p\0r\0o\0m\0p\0t\0\"\0:\0\"\0\x3D\xD8\0\xDE\"\0,\0"
          "\"\0a\0n\0s\0w\0e\0r\0\"\0:\0\x31\0}\0"s,
          join({R"({"q": {"a": [1, "b"]}})", R"({q.a.1} \boxed{} {{x}})", "q.a.0"})};
}

void run(std::string_view input) {
  const auto [content, prompt_template, answer_field] = split<3>(input);
  // Parquet is another program's to read, and a run file holds only UTF-8.
  if (content.find("ARROW1") != std::string_view::npos || content.find("\xFF\xFF") != std::string_view::npos ||
      content.find("PAR1") != std::string_view::npos ||
      content.find(std::string_view("P\0A\0R", 5)) != std::string_view::npos)
    return;
  RunConfig config;
  config.data.prompt_template = to_valid_utf8(prompt_template);
  config.data.answer_field = to_valid_utf8(answer_field);
  const std::vector files{put_file("train.json", content)};
  const RowStore rows = read_rows(files, config, {.fields = true});
  for (std::int64_t row = 0; row < rows.size(); ++row) {
    const std::string fields = rows.at(row).fields;
    require(is_valid_utf8(fields) && Json::accept(fields), "the fields are JSON");
  }
  require(read_rows(files, config, {Reward::Answer::number}).size() == rows.size(), "the reward drops no row");
}

}  // namespace troupe::fuzz
