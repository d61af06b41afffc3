#include <algorithm>
#include <deque>
#include <future>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/sources/read_rows.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/host.hpp>

namespace troupe {
namespace {

// One thread reads the file, and keeps no more than these busy.
constexpr std::size_t max_threads = 8;
constexpr std::size_t batch_bytes = std::size_t{1} << 20, batch_rows = 4096;

/// Takes the rows of one file, has other threads check them a batch at a time, and stores them in order.
class FileReader {
 public:
  FileReader(const fs::path& path, Layout layout, RowStore& store, std::int64_t max_rows)
      : name_(path.string()), layout_(std::move(layout)), store_(store), max_rows_(max_rows) {}

  /// Returns the number of rows.
  std::size_t read() {
    std::exception_ptr failure;
    try {
      read_table(name_, layout_.columns(), [this](std::string_view object, RowPlace place) { add(object, place); });
    } catch (const InputError&) {
      failure = std::current_exception();
    }
    // The rows before a fault in the format may have an earlier one.
    if (!failed_) {
      send();
      while (!busy_.empty()) receive();
    }
    if (failure) std::rethrow_exception(failure);
    return rows_;
  }

 private:
  struct Batch {
    std::string text;
    /// These are each row's length and place.
    std::vector<std::pair<std::size_t, RowPlace>> rows;
  };

  Fields parse(std::string_view object, RowPlace place) const {
    std::string where = place.in(name_);
    const bool has_lines = place.line > 0;
    Json fields = has_lines ? parse_as_written(object, name_, place.line) : parse_as_written(object, where);
    return {std::move(fields), std::move(where), !has_lines};
  }

  void add(std::string_view object, RowPlace place) {
    if (rows_++ == 0) layout_.settle(parse(object, place));
    batch_.text += object;
    batch_.rows.emplace_back(object.size(), place);
    if (batch_.text.size() < batch_bytes && batch_.rows.size() < batch_rows) return;
    send();
    if (busy_.size() > threads_) receive();
  }

  void send() {
    busy_.push_back(std::async(std::launch::async, [this, batch = std::exchange(batch_, {})] {
      std::vector<RowStore::Packed> packed;
      packed.reserve(batch.rows.size());
      std::string_view text = batch.text;
      for (const auto& [length, place] : batch.rows) {
        packed.emplace_back(layout_.read(parse(text.substr(0, length), place)));
        text.remove_prefix(length);
      }
      return packed;
    }));
  }

  void receive() {
    failed_ = true;
    for (const RowStore::Packed& row : busy_.front().get()) {
      if (store_.size() < max_rows_) store_.add(row);
    }
    busy_.pop_front();
    failed_ = false;
  }

  std::string name_;
  Layout layout_;
  RowStore& store_;
  std::int64_t max_rows_;
  std::size_t rows_ = 0, threads_ = std::min(max_threads, allowed_cores().size());
  /// The oldest batch has thrown.
  bool failed_ = false;
  Batch batch_;
  // The futures come last, so that the threads end before what they use.
  std::deque<std::future<std::vector<RowStore::Packed>>> busy_;
};

}  // namespace

RowStore read_rows(const std::vector<fs::path>& files, const RunConfig& config, const RowNeeds& needs,
                   std::int64_t max_rows) {
  const Layout layout(config, needs);
  RowStore store(offload_folder(config));
  std::size_t rows = 0;
  for (const fs::path& file : files) {
    const std::size_t own_rows = FileReader(file, layout, store, max_rows).read();
    // Spark and others write shards without rows, but those are never without bytes, as a failed export is.
    std::error_code pipe;
    rows += own_rows;
    if (own_rows == 0 && (fs::file_size(file, pipe) == 0 || (rows == 0 && &file == &files.back()))) {
      throw InputError("{} has no rows. Add one for each prompt", file.string());
    }
  }
  return store;
}

}  // namespace troupe
