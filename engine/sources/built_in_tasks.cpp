#include <algorithm>
#include <array>
#include <cctype>
#include <functional>
#include <set>

#include <troupe/engine/sources/built_in_tasks.hpp>
#include <troupe/io/hash.hpp>

namespace troupe {
namespace {

constexpr std::size_t train_rows = 800, held_out_rows = 100;

/// Gives a number below its argument.
using Dice = std::function<std::size_t(std::size_t)>;

struct Category {
  std::string_view name;
  std::array<std::string_view, 10> words;
};

constexpr std::array<Category, 5> categories{{
    {"an animal", {"dog", "cat", "horse", "lion", "tiger", "rabbit", "sheep", "cow", "wolf", "monkey"}},
    {"a color", {"red", "blue", "green", "yellow", "purple", "black", "white", "pink", "brown", "gray"}},
    {"a fruit", {"apple", "banana", "grape", "lemon", "mango", "peach", "pear", "cherry", "melon", "plum"}},
    {"a vehicle", {"car", "bus", "truck", "train", "bicycle", "boat", "plane", "taxi", "van", "tractor"}},
    {"a job", {"doctor", "teacher", "farmer", "nurse", "lawyer", "chef", "pilot", "dentist", "baker", "judge"}},
}};

/// Makes a row such as "Which word is a fruit: dog, pear, bus?", with the answer "pear".
Row pick_word(const Dice& dice) {
  const std::vector<std::size_t> order = shuffled(categories.size(), static_cast<std::int64_t>(dice(1U << 30)), 0);
  std::array<std::string_view, 3> words;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const auto& choices = categories[order[i]].words;
    words[i] = choices[dice(choices.size())];
  }
  const std::size_t wanted = dice(words.size());
  const std::string question = fmt::format("Which word is {}: {}, {} or {}? Answer with one word.",
                                           categories[order[wanted]].name, words[0], words[1], words[2]);
  return {Json::array({{{"role", "user"}, {"content", question}}}), std::string(words[wanted])};
}

/// Makes a row such as "372=", with the answer "7".
Row largest_digit(const Dice& dice) {
  const std::string digits = fmt::format("{:03}", dice(1000));
  return {digits + "=", std::string(1, std::ranges::max(digits))};
}

/// Returns 1 if the completion names the answer and no other word of the task, so that listing the choices earns
/// nothing.
double names_only_the_answer(const Completion& completion) {
  std::set<std::string> named;
  std::string word;
  for (const unsigned char letter : std::string(completion.text) + ' ') {
    if (std::isalpha(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
      continue;
    }
    const auto has_word = [&](const Category& category) { return std::ranges::count(category.words, word) > 0; };
    if (std::ranges::any_of(categories, has_word)) named.insert(word);
    word.clear();
  }
  return named == std::set{std::string(completion.answer)} ? 1 : 0;
}

double is_the_answer(const Completion& completion) { return completion.text == completion.answer ? 1 : 0; }

}  // namespace

TaskData make_task(std::string_view name, std::int64_t seed) {
  std::int64_t throws = 0;
  const Dice dice = [&](std::size_t sides) { return random_bits({seed, throws++}) % sides; };
  const bool words = name == "pick_word";
  TaskData task{.reward = {words ? names_only_the_answer : is_the_answer}};
  std::set<std::string> seen;
  while (task.train.size() < train_rows) {
    Row row = words ? pick_word(dice) : largest_digit(dice);
    if (!seen.insert(row.prompt.dump()).second) continue;
    row.where = fmt::format("the task {}", name);
    (task.held_out.size() < held_out_rows ? task.held_out : task.train).push_back(std::move(row));
  }
  return task;
}

}  // namespace troupe
