// The input is a template, and perhaps messages and a tokenizer_config.json, which is then read in its place.

#include "support/target.hpp"
#include <troupe/io/text/chat_template.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::fuzz {
namespace {

constexpr std::string_view usual_messages =
    R"([{"role":"user","content":" Hé, wörld\n2 "},{"role":"assistant","tool_calls":[{"a":[1,null,-2.5]}]}])";

}  // namespace

std::vector<std::string> seeds() {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): most templates take several lines.
  return {
      join({"{{ messages | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}{{ messages }}", usual_messages}),
      join({"", usual_messages,
            R"({"bos_token":{"content":"<s>"},"chat_template":[{"name":"default","template":"{{ bos_token }}"}]})"}),
      "{%- for m in messages if m.role != 'x' -%}{{ loop.index ~ loop.cycle(1, 2) ~ m['role'] }}\n"
      "{% if loop.last %}{% break %}{% elif m.content is string %}{% continue %}{% endif %}{% else %}e{% endfor %}",
      "{% macro f(a, b='\\u00e9\\n') %}{{ a[1:] ~ b }}{{ f(a[::-2]) if a | length > 1 }}{% endmacro %}{{ f('abc') }}",
      "{% set ns = namespace(v=[1]) %}{% for i in range(1, 9, 2) %}{% set ns.v = ns.v + [ns.v] * 2 %}{% endfor %}",
      "{# c #}{% raw %}{{{% endraw %}{% with a, b = (1, 2) %}{% filter upper | trim %} x {% endfilter %}{% endwith %}"
      "{% set t | title %}a b{% endset %}{% generation %}{{ t | indent(2, true) | e + '<' }}{% endgeneration %}",
      "{{ 7 // 2 + 2 ** 8 - -5 % 3 * 1.5e2 / 4 }}{{ 1 < 2 <= 3 and not 0 or 1 in [1] }}{{ '2.5' | float | round(1) }}"
      "{{ '3' | int | abs is divisibleby 3 }}{{ x | default(none) is sameas none }}",
      "{{ '%-5s %03d %.2f %r' % ('a', 1, 2, 'b') }}{{ '{} {k}'.format(1, k=2) }}{{ strftime_now('%d %b %Y') }}",
      "{% set s = messages[0].content %}{{ s.split(',', 1) + s.rsplit() + s.splitlines(true) }}{{ s.strip(' H') }}"
      "{{ s.replace('', '-', 3).title().partition('-') }}{{ s.find('w', 2) + s.rfind('l') + s.count('l') }}"
      "{{ s.startswith(('a', 'b'), 1) or s.islower() }}{{ '-'.join(s).removesuffix(' ') }}",
      "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='content') | map('lower') | join(', ') }}"
      "{{ [3, 1, 3] | unique | sort(reverse=true) | reject('odd') | sum }}{{ 'abc' | list | reverse | max }}"
      "{{ dict({'b': 1}, a=2) | dictsort | first | last }}{{ {1: 2}.items() | list }}{{ {1: 2}.get(3, 4) }}",
  };
  // NOLINTEND(bugprone-suspicious-missing-comma)
}

void run(std::string_view input) {
  const auto [text, messages, config] = split<3>(input);
  auto chat = config.empty()
                  ? ChatTemplate(text, "chat_template.jinja")
                  : ChatTemplate::from_files(ModelFiles(put_file("tokenizer_config.json", config).parent_path()));
  if (!chat) return;
  chat->fix_date(std::chrono::year(2024) / 2 / 29);
  static const Json usual = parse_json(usual_messages, "messages");
  const std::string prompt = chat->render(messages.empty() ? usual : parse_json(messages, "messages"), true);
  require(is_valid_utf8(prompt), "a prompt is valid UTF-8");
}

}  // namespace troupe::fuzz
