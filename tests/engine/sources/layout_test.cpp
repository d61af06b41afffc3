#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include "support/refusals.hpp"
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/sources/read_rows.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using test::refusal;
using Strings = std::vector<std::string>;

namespace {

std::vector<Row> read(const std::string& lines, const RowNeeds& needs = {Reward::Answer::text},
                      const Strings& settings = {}) {
  const test::TempDir dir;
  write_file(dir / "run.json", "{}");
  write_file(dir / "t.jsonl", lines);
  const RowStore store = read_rows({dir / "t.jsonl"}, read_run_file(dir / "run.json", settings), needs);
  std::vector<Row> rows(store.size());
  for (std::size_t row = 0; row < rows.size(); ++row) rows[row] = store.at(row);
  return rows;
}

std::string repeated(const std::string& line, int count) {
  std::string lines;
  for (int i = 0; i < count; ++i) lines += line + '\n';
  return lines;
}

}  // namespace

TEST_CASE("data: answers and fields reach the reward as written, after 10,000 rows of null too") {
  const auto line = [](const std::string& value) {
    return R"({"prompt":"p","reward_model":{"ground_truth":)" + value + R"(},"extra":[)" + value + "]}";
  };
  const Strings values{"\"007\"", "\"1.0\"", "7", "1.50", "98765432109876543210", "[1.0,{}]"};
  std::string lines = repeated(line("null"), 10'000);
  for (const std::string& value : values) lines += line(value) + '\n';
  const std::vector<Row> rows = read(lines, {.fields = true});
  REQUIRE(rows.size() == 10'006);
  CHECK((rows[0].answer.empty() && rows[0].fields == line("null")));
  for (std::size_t i = 0; i < values.size(); ++i) {
    CHECK(rows[10'000 + i].answer == (i < 2 ? values[i].substr(1, 3) : values[i]));
    CHECK(rows[10'000 + i].fields == line(values[i]));
  }
  CHECK(read(line("7"))[0].fields.empty());
}

TEST_CASE("data: verl's and TRL's layouts need no settings") {
  const std::string nested = R"({"data_source":"gsm","prompt":[{"role":"user","content":"q","name":null}],)"
                             R"("answer":"no","reward_model":{"ground_truth":2.0},"extra_info":{"index":3}})";
  Json as_text = parse_json(nested, "");
  for (const char* name : {"prompt", "reward_model", "extra_info"}) as_text[name] = to_text(as_text[name]);
  for (const Row& row : read(nested + '\n' + to_text(as_text), {.fields = true})) {
    CHECK(to_text(row.prompt) == R"([{"role":"user","content":"q"}])");
    CHECK(Strings{row.answer, row.source, row.fields} == Strings{"2.0", "gsm", nested});
  }
  CHECK(read(R"({"prompt": "[{1}]", "solution": "s"})")[0].answer == "s");
  CHECK(read(R"({"prompt": "p", "solution": "s", "answer": "a"})")[0].answer == "a");
  const Row loose = read(R"({"Prompt": "p", "ANSWER": 1, "Data Source": " d "})", {.fields = true})[0];
  CHECK(Strings{loose.prompt, loose.answer, loose.source} == Strings{"p", "1", "d"});
  CHECK(parse_json(loose.fields, "")["answer"] == 1);
}

TEST_CASE("data: a parameter's null default stays, unless the schemas are padded") {
  const auto tools_of = [](const std::string& properties) {
    const std::string tools =
        R"([{"type":"function","function":{"name":"f","parameters":{"properties":)" + properties + "}}}]";
    return read(R"({"prompt":[{"role":"user","content":"q"}],"answer":"a","tools":)" + tools + '}')[0]
        .template_arguments;
  };
  CHECK_THAT(tools_of(R"({"a":{"default":null}})"), ContainsSubstring(R"({"a":{"default":null}})"));
  CHECK_THAT(tools_of(R"({"a":{"default":null},"b":null})"), ContainsSubstring(R"({"a":{}})"));
}

TEST_CASE("data: any other layout is named by paths, a template, a system prompt and a pattern") {
  const std::string line = R"({"q": {"text": "{n}?", "n": 1.50}, "turns": [{"a.b": "so\n#### 1,200"}], "set": "s"})";
  const Row row =
      read(line, {},
           {R"(data.prompt_template={q.text} {q.n} \boxed{} {{q}} {{{set}}} x^{y^{2}})", "data.system_prompt=Be brief.",
            "data.answer_field=turns.0.a.b", "data.answer_pattern=#### (.+)", "data.source_field=set"})[0];
  CHECK(row.prompt == Json::array({{{"role", "system"}, {"content", "Be brief."}},
                                   {{"role", "user"}, {"content", R"({n}? 1.50 \boxed{} {q} {s} x^{y^{2}})"}}}));
  CHECK(Strings{row.answer, row.source} == Strings{"1,200", "s"});
  CHECK(read(R"({"prompt": "p", "answer": "a 12 b"})", {}, {R"(data.answer_pattern=\d+)"})[0].answer == "12");
  CHECK(read(R"({"prompt": "p"})", {}, {"data.chat=true"})[0].prompt[0]["role"] == "user");
  CHECK(read(R"({"prompt": [{"role": "system", "content": "own"}]})", {}, {"data.system_prompt=s"})[0].prompt.size() ==
        1);
}

TEST_CASE("data: the first bad row is named, with its field") {
  const std::string good = R"({"prompt": "p", "answer": "1,234.5", "solution": 2})";
  const std::vector<Strings> cases{
      {repeated(good, 6) + R"({"prompt": "p", "solution": 2})", "t.jsonl, line 7: the field \"answer\" is missing"},
      {repeated(good, 5000) + repeated("{}", 20'000) + "junk", "line 5001: the field \"prompt\""},
      {"{\"prompt\": \"p\", \"solution\": 2}\n" + good, "line 2: this row has \"answer\""},
      {R"({"prompt": "p", "answer": [1]})", "as in \"answer.0\""},
      {R"({"prompt": "p", "answer": "12,5"})", "two ways"},
      {R"({"prompt": "p", "answer": "1\u00a0234"})", "two ways"},
      {R"({"Prompt": "p", "PROMPT": "q"})", "could be the field"},
      {R"({"prompt": "[{'role': 'user', 'content': 'q'}]"})", "json.dumps"},
      {good, "no match of data.answer_pattern", "data.answer_pattern=####"},
      {good, "data.answer_pattern: the pattern", "data.answer_pattern=("},
      {good, "the field \"question\" is missing", "data.prompt_template={question}"},
      {good, "names no field", "data.prompt_template={{ prompt }}"},
      {good, "follows a LaTeX command", R"(data.prompt_template={prompt} \boxed{answer})"}};
  for (const Strings& bad : cases) {
    CHECK_THAT(refusal([&] { read(bad[0], {Reward::Answer::number}, Strings(bad.begin() + 2, bad.end())); }),
               ContainsSubstring(bad[1]));
  }
  const auto no_reward = [](std::string_view source, std::string_view /*answer*/) { return std::string(source); };
  CHECK_THAT(refusal([&] { read(good + "\n{\"prompt\": \"p\", \"data_source\": \"new\"}", {.objection = no_reward}); }),
             ContainsSubstring("line 2: new"));
}
